//! The masquerade policy: its configuration files, and its verdict for an address.

mod cidr;
mod document;
pub mod duration;
mod manifest;
mod merge;
mod policy;
mod ranges;
mod report;
mod settings;
#[cfg(test)]
mod tests;
mod translation;
mod verdict;

pub use manifest::files_in_manifest;
pub use merge::{Parsed, parse};
pub use policy::{MAX_RANGES, MIN_RESYNC, Options, PRIVATE, Policy};
pub use report::ConfigError;
pub use translation::{PortRanges, Translation};
pub use verdict::{Rule, Verdict};

/// ip-masq-agent's iptables chain.
pub const DEFAULT_CHAIN: &str = "IP-MASQ-AGENT";

/// Whether someone who chose this name probably meant `ip-masq-agent`.
pub fn is_like_config_name(name: &str) -> bool {
    name.replace("dnsmasq", "").contains("masq") || strsim::damerau_levenshtein(name, "ip-masq-agent") <= 2
}
