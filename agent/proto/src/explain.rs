//! What `berth explain` asks, and its answer.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    /// `namespace/name`, a container ID or one of the pod's addresses.
    pub pod: String,
    /// An address or another pod on the node, perhaps with a port and a protocol, as in `shop/dns-0:53/udp`.
    pub destination: String,
}

/// An address and any port, from `10.0.0.1`, `10.0.0.1:443`, `fd00::1` or `[fd00::1]:443`.
pub fn parse_destination(text: &str) -> Option<(IpAddr, Option<u16>)> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let with_port = || text.parse().ok().map(|it: SocketAddr| (it.ip(), Some(it.port())));
    let (address, port) = bare.parse().ok().map(|address| (address, None)).or_else(with_port)?;
    Some((IpAddr::to_canonical(&address), port))
}

/// A destination, split into its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target<'a> {
    /// An address or a pod, as it was written.
    pub host: &'a str,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    /// `tcp`, `udp` or `sctp`, in any letter case.
    pub protocol: Option<&'a str>,
}

impl<'a> Target<'a> {
    /// Also reads `shop/db-0:5432` and `10.0.0.1:53/udp`.
    pub fn parse(text: &'a str) -> Self {
        let is_protocol = |name: &str| ["tcp", "udp", "sctp"].iter().any(|it| it.eq_ignore_ascii_case(name));
        // A pod may be named `udp`, and then no port comes before it.
        let split = text.rsplit_once('/').filter(|(rest, name)| is_protocol(name) && rest.contains(':'));
        let (host, protocol) = split.map_or((text, None), |(rest, name)| (rest, Some(name)));
        if let Some((address, port)) = parse_destination(host) {
            return Self { host, address: Some(address), port, protocol };
        }
        let split = host.rsplit_once(':').and_then(|(name, port)| Some((name, Some(port.parse().ok()?))));
        let (host, port) = split.unwrap_or((host, None));
        Self { host, address: None, port, protocol }
    }

    /// The same destination, with this address for its host.
    pub fn at(&self, address: IpAddr) -> String {
        let end = self.port.map_or_else(|| address.to_string(), |port| SocketAddr::new(address, port).to_string());
        [end.as_str()].into_iter().chain(self.protocol.filter(|_| self.port.is_some())).collect::<Vec<_>>().join("/")
    }
}

/// The topic of the step which says that only the receiver's node can judge its ingress.
pub const POLICY_ELSEWHERE: &str = "network policy";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Explanation {
    pub summary: String,
    pub outcome: Outcome,
    /// The source that the other side sees, where the packets get there and berth can tell.
    pub source: Option<IpAddr>,
    pub masqueraded: bool,
    /// The device by which the packets leave.
    pub device: Option<String>,
    pub gateway: Option<IpAddr>,
    pub fast_path: Offload,
    /// Some of the flows that conntrack has.
    pub flows: Vec<Flow>,
    pub steps: Vec<Step>,
}

impl Explanation {
    pub fn say(&mut self, topic: &str, text: impl Into<String>) {
        self.steps.push(Step { topic: topic.into(), text: text.into(), fault: false });
    }

    pub fn blame(&mut self, topic: &str, text: impl Into<String>) {
        self.steps.push(Step { topic: topic.into(), text: text.into(), fault: true });
    }

    /// Ends the traffic's way. Returns the summary's verdict.
    pub fn stop(&mut self, outcome: Outcome, topic: &str, cause: &str, more: &str) -> String {
        self.outcome = outcome;
        self.blame(topic, format!("{cause}; {more}"));
        format!("{}: {cause}", if outcome == Outcome::Dropped { "dropped" } else { "unreachable" })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Forwarded,
    /// It ends in the sender or in the node itself.
    Local,
    /// kube-proxy picks where it goes, and conntrack shows no choice yet.
    Service,
    Unreachable,
    Dropped,
    /// A firewall drops it, but for rules that berth cannot judge.
    MayBeDropped,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Offload {
    /// A flow holds a lease now.
    Active,
    /// An established flow would get one.
    Eligible,
    #[default]
    #[serde(other)]
    No,
}

/// One thing that happens to the traffic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub topic: String,
    pub text: String,
    /// Whether this is why the traffic fails, or does what the policy does not say.
    pub fault: bool,
}

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// A conntrack entry. Protocols without ports have port 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub protocol: u8,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// `from` and `to` after all translation.
    pub seen_as: SocketAddr,
    pub endpoint: SocketAddr,
    pub answered: bool,
    /// A TCP connection that has had a FIN or a RST.
    pub closed: bool,
    pub leased: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_an_address_with_or_without_a_port() {
        let read = |text| parse_destination(text).map(|(address, port)| (address.to_string(), port));
        assert_eq!(read("10.0.0.1:443"), Some(("10.0.0.1".into(), Some(443))));
        assert_eq!(read("[fd00::1]:53"), Some(("fd00::1".into(), Some(53))));
        assert_eq!(read("[fd00::1]"), Some(("fd00::1".into(), None)));
        assert_eq!(read("::ffff:10.0.0.1"), Some(("10.0.0.1".into(), None)));
        for bad in ["", "example.com", "10.0.0.1:65536", "10.0.0.0/8", "010.0.0.1", "[fd00::1"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
