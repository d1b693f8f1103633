//! The nat chain that ip-masq-agent leaves behind. It runs before berth's, so what it masquerades stays masqueraded.

use std::{fmt, io, net::IpAddr};

use anyhow::{Context, Result};
use berth_policy::masquerade::Policy;
use berth_proto::net::{Family, number};
use ipnet::IpNet;

use super::{
    backend::Backend,
    legacy, nft,
    rule::{Action, Rule, Test},
};

const TABLE: &str = "nat";
const CALLER: &str = "POSTROUTING";

/// A chain in iptables' nat table that POSTROUTING jumps to.
#[derive(Clone, Debug, PartialEq)]
pub struct OldChain {
    pub family: Family,
    name: String,
    backend: Backend,
    rules: Vec<Rule>,
}

/// The chains of this name, in both families and both backends. Only root sees the legacy backend.
pub fn old_chains(name: &str) -> Result<Vec<OldChain>> {
    find(name, legacy::read_if_visible)
}

/// As [`old_chains`], but fails rather than overlook a backend.
pub fn every_old_chain(name: &str) -> Result<Vec<OldChain>> {
    find(name, legacy::read)
}

fn find(name: &str, read_legacy: fn(Family, &str) -> io::Result<Option<legacy::Table>>) -> Result<Vec<OldChain>> {
    let is_called = |callers: &[Rule]| callers.iter().any(|rule| rule.jumps_to(name));
    let rules_in = |backend, family| -> io::Result<Option<Vec<Rule>>> {
        if backend == Backend::Legacy {
            let table = read_legacy(family, TABLE)?;
            let called = table.filter(|table| is_called(&table.built_in(libc::NF_INET_POST_ROUTING).0));
            return Ok(called.map(|table| table.chain(name)));
        }
        let table = nft::Table::iptables(family, TABLE);
        is_called(&table.rules(CALLER)?).then(|| table.rules(name)).transpose()
    };
    let mut chains = Vec::new();
    for backend in [Backend::Nft, Backend::Legacy] {
        for family in Family::BOTH {
            let rules = rules_in(backend, family).with_context(|| {
                format!("cannot read the nat table of {} (it takes NET_ADMIN)", backend.program(family))
            })?;
            chains.extend(rules.map(|rules| OldChain { family, name: name.to_owned(), backend, rules }));
        }
    }
    Ok(chains)
}

impl OldChain {
    /// An address that this chain masquerades although it is in `exempt`, whose ranges are inclusive.
    ///
    /// A rule that tests more than the destination is taken to masquerade if it may, and never to exempt.
    pub fn disagrees(&self, exempt: &[(IpAddr, IpAddr)]) -> Option<IpAddr> {
        let everything = self.family.everything();
        let mut skipped = Vec::new();
        let mut checked = None;
        for rule in &self.rules {
            match (&rule.action, rule.tests.as_slice()) {
                (Action::Return | Action::Accept, []) => break,
                (Action::Return | Action::Accept, [Test::To(net)]) => skipped.push(*net),
                (Action::Masquerade | Action::Snat, tests) => {
                    let destination = tests.iter().find(|test| matches!(test, Test::To(_) | Test::NotTo(_)));
                    // With --to-ports, many rules in a row masquerade the same addresses.
                    if checked.replace(destination) == Some(destination) {
                        continue;
                    }
                    let (scope, also_skipped) = match destination {
                        Some(&Test::To(net)) => (net, None),
                        Some(&Test::NotTo(net)) => (everything, Some(net)),
                        _ => (everything, None),
                    };
                    let skipped = skipped.iter().copied().chain(also_skipped).collect();
                    if let found @ Some(_) = first_masqueraded(exempt, scope, skipped) {
                        return found;
                    }
                }
                _ => {}
            }
        }
        None
    }

    /// Whether it has a rule that masquerades. ip-masq-agent adds the jump before it fills the chain.
    pub fn masquerades(&self) -> bool {
        self.rules.iter().any(|rule| rule.action.translates())
    }

    /// Deletes the jumps to the chain in one step, and the chain with them unless another one uses it.
    pub fn remove(&self) -> Result<()> {
        match self.backend {
            Backend::Nft => nft::Table::iptables(self.family, TABLE).remove_chain(CALLER, &self.name),
            Backend::Legacy => legacy::remove_chain(self.family, TABLE, libc::NF_INET_POST_ROUTING, &self.name),
        }
        .with_context(|| format!("cannot remove {}", self.label()))
    }

    pub fn label(&self) -> String {
        format!("the iptables chain {} ({}, {} backend)", self.name, self.family, self.backend.name())
    }
}

impl fmt::Display for OldChain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} still runs before berth's rules; {}", self.label(), retire(&self.name))
    }
}

/// How to get rid of ip-masq-agent's chain.
pub fn retire(name: &str) -> String {
    format!("once ip-masq-agent is gone, run `berth retire-chain --masq-chain={name}` on this node")
}

/// The first address of `ranges` that is in `scope` and in none of `skipped`.
fn first_masqueraded(ranges: &[(IpAddr, IpAddr)], scope: IpNet, skipped: Vec<IpNet>) -> Option<IpAddr> {
    let as_policy =
        Policy { non_masquerade: skipped, masq_link_local: true, masq_link_local_ipv6: true, ..Policy::default() };
    let skipped = as_policy.exempt_ranges();
    ranges.iter().find_map(|&(first, last)| {
        let (first, last) = (first.max(scope.network()), last.min(scope.broadcast()));
        match skipped.get(skipped.partition_point(|&(_, end)| end < first)) {
            _ if first > last => None,
            // Skipped ranges do not touch, so the address after one is never skipped.
            Some(&(start, end)) if start <= first => (end < last).then(|| Family::of(end).address(number(end) + 1)),
            _ => Some(first),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to(net: &str) -> Test {
        Test::To(net.parse().unwrap())
    }

    /// What a chain of these rules masquerades of 10.0.0.0/15 and fd00::/8.
    fn disagreement(family: Family, rules: &[(&[Test], Action)]) -> Option<String> {
        let rules = rules.iter().map(|(tests, action)| Rule { tests: tests.to_vec(), action: action.clone(), id: 0 });
        let chain = OldChain { family, name: "OLD".into(), backend: Backend::Nft, rules: rules.collect() };
        let exempt = ["10.0.0.0/15", "fd00::/8"].map(|net| net.parse::<IpNet>().unwrap());
        chain.disagrees(&exempt.map(|net| (net.network(), net.broadcast()))).map(|address| address.to_string())
    }

    const MASQUERADE: (&[Test], Action) = (&[], Action::Masquerade);

    #[test]
    fn a_chain_agrees_if_it_spares_all_that_is_exempt_in_its_family() {
        let halves = [(&[to("10.0.0.0/16")][..], Action::Return), (&[to("10.1.0.0/16")], Action::Accept), MASQUERADE];
        assert_eq!(disagreement(Family::V4, &halves), None);
        assert_eq!(disagreement(Family::V6, &[(&[to("fc00::/7")], Action::Return), MASQUERADE]), None);
        assert_eq!(disagreement(Family::V4, &[(&[], Action::Return), MASQUERADE]), None);
        assert_eq!(disagreement(Family::V4, &[]), None);
    }

    #[test]
    fn the_first_exempt_address_that_is_not_spared_is_named() {
        let half = [(&[to("10.0.0.0/16")][..], Action::Return), MASQUERADE];
        assert_eq!(disagreement(Family::V4, &half).unwrap(), "10.1.0.0");
        assert_eq!(disagreement(Family::V6, &[MASQUERADE]).unwrap(), "fd00::");
    }

    #[test]
    fn a_late_or_conditional_exemption_does_not_count() {
        let late = [MASQUERADE, (&[to("10.0.0.0/8")], Action::Return)];
        let conditional = [(&[to("10.0.0.0/8"), Test::Other][..], Action::Return), MASQUERADE];
        for rules in [late, conditional] {
            assert_eq!(disagreement(Family::V4, &rules).unwrap(), "10.0.0.0");
        }
    }

    #[test]
    fn a_masquerade_rule_counts_only_for_its_own_destinations() {
        let only = |test| disagreement(Family::V4, &[(&[test], Action::Masquerade)]);
        assert_eq!(only(to("10.1.2.0/24")).unwrap(), "10.1.2.0");
        assert_eq!(only(to("11.0.0.0/8")), None);
        assert_eq!(only(Test::NotTo("10.0.0.0/8".parse().unwrap())), None);
    }
}
