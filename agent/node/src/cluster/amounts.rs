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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    overhead: Amounts,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    resources: Resources,
    restart_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Amounts,
}

impl PodSpec {
    /// The most that its containers ask for at any one time. A sidecar runs beside all that start after it.
    pub fn request(&self) -> u64 {
        let of = |container: &Container| container.resources.requests.ip().unwrap_or(0);
        let (mut sidecars, mut peak) = (0_u64, 0);
        for container in &self.init_containers {
            let together = sidecars.saturating_add(of(container));
            peak = peak.max(together);
            sidecars = if container.restart_policy == "Always" { together } else { sidecars };
        }
        let running = self.containers.iter().map(of).fold(sidecars, u64::saturating_add);
        running.max(peak).saturating_add(self.overhead.ip().unwrap_or(0))
    }
}

/// A whole Quantity in the API server's canonical form, which writes 1000 as `1k`.
fn parse(text: &str) -> Option<u64> {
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
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_are_read_with_their_suffixes() {
        let read = ["0", "254", "1k", "1M", "2Ki", "3e3", "900E", "", "k", "1x", "-1"].map(parse);
        let whole = [0, 254, 1000, 1_000_000, 2048, 3000, u64::MAX].map(Some);
        assert_eq!((&read[..7], &read[7..]), (&whole[..], &[None; 4][..]));
    }

    #[test]
    fn a_pods_request_is_its_peak() {
        let asks = |count: u8, policy| json!({"resources": {"requests": {"berth.dev/ip": count.to_string()}}, "restartPolicy": policy});
        for (spec, request) in [
            (json!({"containers": [{"resources": {"requests": {"cpu": "1"}}}]}), 0),
            (json!({"containers": [asks(1, ""), asks(1, ""), {}]}), 2),
            (json!({"initContainers": [asks(1, "")], "containers": [asks(1, "")]}), 1),
            (json!({"initContainers": [asks(1, "Always")], "containers": [asks(1, "")]}), 2),
            (json!({"initContainers": [asks(1, "Always"), asks(3, "")], "containers": [asks(1, "")]}), 4),
            (json!({"overhead": {"berth.dev/ip": "1"}, "containers": [asks(1, "")]}), 2),
        ] {
            assert_eq!(PodSpec::deserialize(&spec).unwrap().request(), request, "{spec}");
        }
    }
}
