//! The questions that `berth history` takes, and its answers.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A longer answer is refused, so that a query cannot exhaust the agent's container.
pub const MAX_ENTRIES: usize = 10_000;
/// That refusal, which `kubectl berth` must tell from a node that cannot be asked.
pub const TOO_MANY: &str = "too many records match; narrow the question with a port, --at or --to";

/// An address, with or without a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub port: Option<u16>,
}

impl Endpoint {
    pub fn matches(self, other: SocketAddr) -> bool {
        self.address == other.ip() && self.port.is_none_or(|port| port == other.port())
    }
}

impl From<IpAddr> for Endpoint {
    fn from(address: IpAddr) -> Self {
        Self { address, port: None }
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    /// A dual-stack server logs an IPv4 client as `::ffff:192.0.2.1`, so that form is read too.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
        let with_port = |_| text.parse().map(|it: SocketAddr| (it.ip(), Some(it.port())));
        match bare.parse().map(|address: IpAddr| (address, None)).or_else(with_port) {
            Ok((address, port)) => Ok(Self { address: address.to_canonical(), port }),
            Err(_) => {
                Err("write an address with an optional port, as in 10.244.1.17, 192.0.2.11:40312 or [fd00::1]:443")
            }
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.address, port).fmt(out),
            None => self.address.fmt(out),
        }
    }
}

/// A stretch of time, with both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Window {
    pub const ALWAYS: Self = Self { from: Timestamp::MIN, until: Timestamp::MAX };

    pub fn overlaps(self, other: Self) -> bool {
        self.from <= other.until && other.from <= self.until
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Question {
    pub about: Endpoint,
    /// Only connections to this destination.
    pub to: Option<Endpoint>,
    pub window: Window,
}

/// Who had an address. What is not known is None.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// `NAMESPACE/NAME`.
    pub pod: Option<String>,
    pub uid: Option<String>,
    /// The pod's controller, as `KIND/NAME`.
    pub owner: Option<String>,
    #[serde(rename = "containerID")]
    pub container_id: Option<String>,
    /// The pod's node.
    pub node: Option<String>,
}

/// A connection whose source a node translated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Translation {
    pub port: u16,
    pub protocol: String,
    /// Before the translation.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub translated_on: String,
}

/// One use of an address: by a pod as its own, or by a translated connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    #[serde(flatten)]
    pub identity: Identity,
    pub address: IpAddr,
    pub from: Timestamp,
    /// None while it lasts.
    pub until: Option<Timestamp>,
    /// For a connection whose start was recorded. It began between `from` and this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub began_by: Option<Timestamp>,
    /// The use was under way at `from`, and its start was not recorded.
    pub began_earlier: bool,
    /// The use was under way at `until`, and its end was not recorded.
    pub ended_later: bool,
    #[serde(flatten)]
    pub translation: Option<Translation>,
}

impl Entry {
    pub fn window(&self) -> Window {
        Window { from: self.from, until: self.until.unwrap_or(Timestamp::MAX) }
    }

    /// A connection's entry for each of `holders` that had its source address when it began, which was within `began`.
    /// There are several only if the address changed hands just then. With none, it is the entry as it was.
    pub fn attributed(self, holders: &[Self], began: Window) -> Vec<Self> {
        let holders = holders.iter().filter(|it| it.translation.is_none() && it.window().overlaps(began));
        let named: Vec<_> = holders.map(|it| Self { identity: it.identity.clone(), ..self.clone() }).collect();
        if named.is_empty() { vec![self] } else { named }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum Records {
    Addresses,
    Flows,
}

/// A time for which a node has no records, or not all of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gap {
    pub node: String,
    pub records: Records,
    /// None for the time before the oldest record.
    pub from: Option<Timestamp>,
    /// None if the gap still lasts.
    pub until: Option<Timestamp>,
    /// The pod that had the address when the gap began, and the one that had it when the gap ended.
    pub pod_before: Option<String>,
    pub pod_after: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    /// Oldest first.
    pub entries: Vec<Entry>,
    pub gaps: Vec<Gap>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_read_as_logs_write_it() {
        for (text, read) in [
            (" 10.0.0.1\r\n", "10.0.0.1"),
            ("10.0.0.1:80", "10.0.0.1:80"),
            ("FD00:0::1", "fd00::1"),
            ("[fd00::1]", "fd00::1"),
            ("[fd00::1]:443", "[fd00::1]:443"),
            ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), read);
        }
        for text in ["", "web", "10.0.0.1:", "10.0.0.1:65536", "10.0.0.0/24"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
