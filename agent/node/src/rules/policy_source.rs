//! Decides which policy is in force: the newest good config, else the last good one, else the defaults.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use berth_dataplane::nft::Listing;
use berth_policy::masquerade::{self, Options, Policy};
use berth_proto::{
    condition::{POLICY_VALID, State},
    config_files, digest, hex,
    kernel::{Element, Set},
    reason::Reason,
    status::PolicyStatus,
};
use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

use super::messages::Files;
use crate::board::Board;

/// Editors truncate a file or move it away before they write it, and neither means "use the defaults".
pub const GRACE: Duration = Duration::from_millis(250);

pub struct PolicySource {
    board: Board,
    options: Options,
    pub file: Option<PathBuf>,
    /// None until there is a config or a last good policy.
    pub policy: Option<Policy>,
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
    /// Read again after [`GRACE`].
    Doubtful,
}

impl PolicySource {
    pub fn new(board: Board, options: Options, file: Option<PathBuf>, retained: Option<Policy>) -> Self {
        let mut source =
            Self { board, options, file, policy: None, seen: None, filled: BTreeSet::new(), unannounced: None };
        let defaults = Policy::defaults(&options);
        match retained {
            Some(policy) if policy.exempt_ranges() == defaults.exempt_ranges() && policy.snat.is_empty() => {
                source.adopt(defaults, "defaults", String::new(), Vec::new());
            }
            Some(policy) => source.adopt(policy, "retained", String::new(), Vec::new()),
            None => {}
        }
        source.board.set_condition(POLICY_VALID, &State::no(Reason::Starting, "the config has not been read yet"));
        source
    }

    pub fn read_files(&mut self) -> Reading {
        let Some(path) = &self.file else { return Reading::Unchanged };
        let files = match config_files::read(path) {
            Ok(files) => files,
            Err(error) => {
                self.seen = None;
                return self.refuse(&format!("{error:#}"));
            }
        };
        let filled = files.iter().filter(|(_, bytes)| !bytes.is_empty()).map(|(name, _)| name.clone()).collect();
        let before = std::mem::replace(&mut self.filled, filled);
        if before.is_subset(&self.filled) { self.judge(&files, None) } else { Reading::Doubtful }
    }

    pub fn judge(&mut self, files: &Files, version: Option<String>) -> Reading {
        let parts = files.iter().flat_map(|(name, bytes)| [name.as_bytes(), bytes]);
        let sum = digest(&parts.chain(version.as_ref().map(String::as_bytes)).collect::<Vec<_>>());
        if self.seen.replace(sum) == Some(sum) {
            return Reading::Unchanged;
        }
        match masquerade::parse(files, &self.options) {
            Err(error) => self.refuse(&error.to_string()),
            Ok(parsed) => {
                self.board.count(|tally| tally.configs_accepted += 1);
                let (source, state) = match files.is_empty() {
                    true => ("defaults", State::yes(Reason::Defaults, "there is no config, so the defaults apply")),
                    false => ("config", State::yes(Reason::Loaded, parsed.warnings.join("; "))),
                };
                let version = version.or_else(|| (!files.is_empty()).then(|| hex(&sum))).unwrap_or_default();
                self.adopt(parsed.policy, source, version, parsed.warnings);
                self.board.set_condition(POLICY_VALID, &state);
                Reading::Changed
            }
        }
    }

    fn refuse(&mut self, why: &str) -> Reading {
        self.board.count(|tally| tally.configs_refused += 1);
        let defaults = Policy::defaults(&self.options);
        let has_none = self.policy.is_none();
        if has_none {
            self.adopt(defaults.clone(), "defaults", String::new(), Vec::new());
        }
        let instead = if self.policy == Some(defaults) { "the defaults apply" } else { "the last good policy stays" };
        self.board.set_condition(
            POLICY_VALID,
            &State::no(Reason::Invalid, format!("the config is refused, and {instead}: {why}")),
        );
        if has_none { Reading::Changed } else { Reading::Unchanged }
    }

    fn adopt(&mut self, policy: Policy, source: &str, version: String, warnings: Vec<String>) {
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let ranges = policy.non_masquerade.len() + policy.masquerade.len();
        self.unannounced = Some(PolicyStatus { source: source.into(), version, ranges, warnings, writes: 0 });
        self.policy = Some(policy);
    }

    /// Shows the policy, now that it is in force.
    pub fn announce(&mut self) {
        if let Some(shown) = self.unannounced.take() {
            self.board.edit(|status| status.policy = PolicyStatus { writes: status.policy.writes, ..shown });
        }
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
