//! Amounts of `berth.dev/ip`, read as the scheduler reads them.

use serde::Deserialize;

/// A list of resources, of which only berth's is kept.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Amounts {
    #[serde(rename = "berth.dev/ip")]
    ip: Option<String>,
}

impl Amounts {
    pub fn ip(&self) -> Option<u64> {
        self.ip.as_deref().and_then(parse)
    }
}

/// A whole Quantity in the API server's canonical form, which writes 1000 as `1k`.
pub fn parse(text: &str) -> Option<u64> {
    let (digits, suffix) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let power = |prefixes: [&str; 7], prefix| prefixes.iter().position(|it| *it == prefix).map(|at| at as u32);
    let factor = match (suffix.strip_suffix('i'), suffix.strip_prefix('e')) {
        (Some(prefix), _) => 1024_u64.pow(power(["", "K", "M", "G", "T", "P", "E"], prefix)?),
        (_, Some(exponent)) => 10_u64.saturating_pow(exponent.parse().ok()?),
        _ => 1000_u64.pow(power(["", "k", "M", "G", "T", "P", "E"], suffix)?),
    };
    Some(digits.parse::<u64>().ok()?.saturating_mul(factor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_with_their_suffixes() {
        let read = ["0", "254", "1k", "1M", "2Ki", "3e3", "900E", "", "k", "1x", "-1", "1.5"].map(parse);
        let whole = [0, 254, 1000, 1_000_000, 2048, 3000, u64::MAX].map(Some);
        assert_eq!((&read[..7], &read[7..]), (&whole[..], &[None; 5][..]));
    }
}
