//! Durations in Go's notation: `1h30m`, `1.5h`, `500ms`.

use std::time::Duration;

const SECOND: u128 = 1_000_000_000;

/// Reads what Go's `time.ParseDuration` reads. A negative duration is zero, as it is to Go's `Sleep`.
pub fn parse(text: &str) -> Option<Duration> {
    let negative = text.starts_with('-');
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let numeric = |c: char| c == '.' || c.is_ascii_digit();
    let mut nanos: u128 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        nanos += scale(number, unit_nanos(unit)?)?;
        rest = tail;
        if nanos > i64::MAX as u128 + u128::from(negative) {
            return None;
        }
        if rest.is_empty() {
            return Some(if negative { Duration::ZERO } else { Duration::from_nanos(nanos as u64) });
        }
    }
}

fn unit_nanos(unit: &str) -> Option<u128> {
    Some(match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => 1_000_000,
        "s" => SECOND,
        "m" => 60 * SECOND,
        "h" => 3600 * SECOND,
        _ => return None,
    })
}

fn scale(number: &str, unit: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return None;
    }
    let digits = |text: &str| if text.is_empty() { Some(0) } else { text.parse::<u64>().ok().map(u128::from) };
    // Later digits are worth less than a nanosecond.
    let fraction = &fraction[..fraction.len().min(18)];
    Some(digits(whole)? * unit + digits(fraction)? * unit / 10u128.pow(fraction.len() as u32))
}

/// Writes a duration in seconds, in a form that [`parse`] reads.
pub fn format(duration: Duration) -> String {
    format!("{}s", duration.as_secs_f64())
}
