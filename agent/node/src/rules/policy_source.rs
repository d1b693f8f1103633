//! Decides which policy is in force: the newest good config, else the last good one, else the defaults.

use std::collections::BTreeSet;

use berth_dataplane::nft::Listing;
use berth_policy::masquerade::{self, Options, Policy};
use berth_proto::{
    condition::State,
    digest, hex,
    kernel::{Element, Set},
    reason::Reason,
    status::PolicyStatus,
};
use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

use super::{effects::Effect, messages::Files};

pub struct PolicySource {
    options: Options,
    /// None until there is a config or a last good policy.
    policy: Option<Policy>,
    /// A digest of the config last judged.
    seen: Option<[u8; 6]>,
    /// The files that had content at the last reading.
    filled: BTreeSet<String>,
    /// What status must not show before the kernel has the rules.
    unannounced: Option<PolicyStatus>,
}

/// What reading the files came to.
pub enum Reading {
    Unchanged,
    Changed,
    /// A file has lost its content, perhaps only for a moment. The next reading counts.
    Emptied,
}

impl PolicySource {
    pub fn new(options: Options, retained: Option<Policy>) -> Self {
        let mut source = Self { options, policy: None, seen: None, filled: BTreeSet::new(), unannounced: None };
        let defaults = Policy::defaults(&options);
        match retained {
            Some(policy) if policy.exempt_ranges() == defaults.exempt_ranges() && policy.snat.is_empty() => {
                source.adopt(defaults, "defaults", String::new(), Vec::new());
            }
            Some(policy) => source.adopt(policy, "retained", String::new(), Vec::new()),
            None => {}
        }
        source
    }

    pub fn policy(&self) -> Option<&Policy> {
        self.policy.as_ref()
    }

    pub fn on_files(&mut self, files: Result<Files, String>, out: &mut Vec<Effect>) -> Reading {
        let files = match files {
            Ok(files) => files,
            Err(error) => {
                self.seen = None;
                return self.refuse(&error, out);
            }
        };
        let filled = files.iter().filter(|(_, bytes)| !bytes.is_empty()).map(|(name, _)| name.clone()).collect();
        let before = std::mem::replace(&mut self.filled, filled);
        if before.is_subset(&self.filled) { self.judge(&files, None, out) } else { Reading::Emptied }
    }

    pub fn judge(&mut self, files: &Files, version: Option<String>, out: &mut Vec<Effect>) -> Reading {
        let parts = files.iter().flat_map(|(name, bytes)| [name.as_bytes(), bytes]);
        let sum = digest(&parts.chain(version.as_ref().map(String::as_bytes)).collect::<Vec<_>>());
        if self.seen.replace(sum) == Some(sum) {
            return Reading::Unchanged;
        }
        match masquerade::parse(files, &self.options) {
            Err(error) => self.refuse(&error.to_string(), out),
            Ok(parsed) => {
                let (source, state) = match files.is_empty() {
                    true => (
                        "defaults",
                        State::yes(Reason::Defaults, "there is no masquerade config, so the defaults apply"),
                    ),
                    false => ("config", State::yes(Reason::Loaded, parsed.warnings.join("; "))),
                };
                let version = version.or_else(|| (!files.is_empty()).then(|| hex(&sum))).unwrap_or_default();
                self.adopt(parsed.policy, source, version, parsed.warnings);
                out.push(Effect::ConfigJudged { is_accepted: true, state });
                Reading::Changed
            }
        }
    }

    fn refuse(&mut self, why: &str, out: &mut Vec<Effect>) -> Reading {
        let defaults = Policy::defaults(&self.options);
        let has_none = self.policy.is_none();
        if has_none {
            self.adopt(defaults.clone(), "defaults", String::new(), Vec::new());
        }
        let instead = if self.policy == Some(defaults) { "the defaults apply" } else { "the last good policy stays" };
        let state = State::no(Reason::Invalid, format!("the config is refused, and {instead}: {why}"));
        out.push(Effect::ConfigJudged { is_accepted: false, state });
        if has_none { Reading::Changed } else { Reading::Unchanged }
    }

    fn adopt(&mut self, policy: Policy, source: &str, version: String, warnings: Vec<String>) {
        let ranges = policy.non_masquerade.len() + policy.masquerade.len();
        self.unannounced = Some(PolicyStatus { source: source.into(), version, ranges, warnings, writes: 0 });
        self.policy = Some(policy);
    }

    /// The policy's status, if it has not been shown yet. Call once the kernel has its rules.
    pub fn take_unannounced(&mut self) -> Option<PolicyStatus> {
        self.unannounced.take()
    }
}

/// A policy that gives the same verdicts as the table.
pub fn policy_in(listing: &Listing) -> Option<Policy> {
    use std::net::IpAddr::{V4, V6};
    let mut non_masquerade = Vec::new();
    for element in listing.members(Set::Exempt)? {
        match element {
            Element::Range(V4(first), V4(last)) => {
                non_masquerade.extend(Ipv4Subnets::new(first, last, 0).map(IpNet::V4))
            }
            Element::Range(V6(first), V6(last)) => {
                non_masquerade.extend(Ipv6Subnets::new(first, last, 0).map(IpNet::V6))
            }
            _ => return None,
        }
    }
    let snat = listing.snat.clone();
    Some(Policy { non_masquerade, masq_link_local: true, masq_link_local_ipv6: true, snat, ..Policy::default() })
}
