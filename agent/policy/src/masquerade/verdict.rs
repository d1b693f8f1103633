//! The verdict for one address. It shares no logic with the ranges that the kernel gets, so each checks the other.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;

use super::policy::Policy;

/// What happens to a new connection to some destination, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub masquerade: bool,
    pub rule: Rule,
}

/// The entry that decided a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    LinkLocal(IpNet),
    NonMasquerade(IpNet),
    Masquerade(IpNet),
    /// No range holds the address.
    Unlisted,
}

impl Policy {
    /// Finds the longest prefix that holds `destination`.
    pub fn verdict(&self, destination: IpAddr) -> Verdict {
        // `max_by_key` keeps the last of equals, so this order settles ties.
        let rule = (self.exempt_link_local().map(|net| (net, Rule::LinkLocal(net))))
            .chain(self.non_masquerade.iter().map(|&net| (net, Rule::NonMasquerade(net))))
            .chain(self.masquerade.iter().map(|&net| (net, Rule::Masquerade(net))))
            .filter(|(net, _)| net.contains(&destination))
            .max_by_key(|(net, _)| net.prefix_len())
            .map_or(Rule::Unlisted, |(_, rule)| rule);
        Verdict { masquerade: matches!(rule, Rule::Masquerade(_) | Rule::Unlisted), rule }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LinkLocal(net) => write!(f, "link-local {net}"),
            Self::NonMasquerade(net) => write!(f, "nonMasqueradeCIDRs {net}"),
            Self::Masquerade(net) => write!(f, "masqueradeCIDRs {net}"),
            Self::Unlisted => f.write_str("in no listed range"),
        }
    }
}
