//! berth's routing rules, and where they stand among other programs'.
//!
//! A VPN or a second interface brings a rule such as `from ADDRESS lookup 125`, whose table has a default route and
//! none to pods. berth's rules stand ahead of such a rule, and take only the packets that are berth's to route.

use berth_proto::{
    egress::{EgressAddress, number_bits},
    kernel::{ForeignRule, Item, KUBE_PROXY_MARK, MAIN_TABLE, MarkRule, Rule},
    net::Family,
};
use ipnet::IpNet;

/// Ahead of Tailscale's rules, and behind those of VRFs.
const USUAL_PRIORITY: u32 = 5000;
const MAIN_PRIORITY: u32 = 32766;
/// The first release deletes rules of this priority alone.
const FIRST_RELEASE_PRIORITY: u32 = 32700;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RulePlan {
    source_priority: u32,
    destination_priority: u32,
    egress_priority: u32,
    /// Mark bits by which other programs' rules pick packets. Those packets stay theirs.
    foreign_marks: u32,
    /// Mark bits of packets that will leave under the node's address, and so need no tunnel.
    translated_marks: u32,
    /// The families in which another program's rule could take packets for pods.
    contested: Vec<Family>,
}

impl RulePlan {
    /// `own_mark` is the bit that berth's table sets on translated packets for other nodes.
    pub fn new(foreign: &[ForeignRule], own_mark: u32) -> Self {
        let in_effect = || foreign.iter().filter(|rule| rule.priority < MAIN_PRIORITY);
        // A rule that names a mark means the packets that it takes, and so does one that names pods' addresses.
        let unmarked = || in_effect().filter(|rule| rule.mark == 0);
        let broad = || unmarked().filter(|rule| rule.table != MAIN_TABLE && rule.to.prefix_len() < cover_len(&rule.to));
        let is_contested = |family: &Family| broad().any(|rule| family.has(rule.to.addr()));
        let ahead = |priority: u32, rule: &ForeignRule| priority.min(rule.priority.saturating_sub(1));
        // A packet that a rule picks has all its bits, so one of them will do, and spares the fewest others.
        let one_bit = |rule: &ForeignRule| (rule.mark & !KUBE_PROXY_MARK).checked_ilog2().map_or(0, |bit| 1 << bit);
        Self {
            source_priority: unmarked().fold(USUAL_PRIORITY, ahead),
            destination_priority: broad().fold(USUAL_PRIORITY, ahead),
            egress_priority: in_effect().fold(USUAL_PRIORITY, ahead),
            foreign_marks: in_effect().fold(0, |marks, rule| marks | one_bit(rule)),
            translated_marks: own_mark | KUBE_PROXY_MARK,
            contested: Family::BOTH.into_iter().filter(is_contested).collect(),
        }
    }

    /// The rules that the first release makes, and can remove.
    pub fn of_first_release() -> Self {
        Self { source_priority: FIRST_RELEASE_PRIORITY, ..Self::default() }
    }

    /// Sends packets from these pods to tunnelled nodes through the tunnel.
    pub fn for_sources(&self, pods: IpNet) -> Item {
        let unless_marked = self.foreign_marks | self.translated_marks;
        Item::Rule(Rule { priority: self.source_priority, net: pods, min_prefix: None, unless_marked })
    }

    /// Sends the packets that berth's table has marked for an egress address to that address's table.
    pub fn for_egress(&self, address: EgressAddress, own_mark: u32) -> Item {
        let (mark, mask) = (address.mark(own_mark), own_mark | number_bits(own_mark));
        Item::MarkRule(MarkRule {
            family: address.family(),
            priority: self.egress_priority,
            mark,
            mask,
            table: address.id(),
        })
    }

    /// Keeps packets for these pods to the main table, if anything could take them elsewhere. The kernel tries rules
    /// one by one, so neighbouring blocks share one, which heeds only routes as narrow as theirs.
    pub fn for_destinations(&self, pods: IpNet) -> Option<Item> {
        let net = IpNet::new_assert(pods.addr(), pods.prefix_len().min(cover_len(&pods))).trunc();
        let min_prefix = Some(pods.prefix_len());
        let rule = Rule { priority: self.destination_priority, net, min_prefix, unless_marked: self.foreign_marks };
        self.contested.contains(&Family::of(pods.addr())).then_some(Item::Rule(rule))
    }
}

fn cover_len(net: &IpNet) -> u8 {
    Family::of(net.addr()).pick(16, 48)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(rules: &[(u32, &str, u32)]) -> RulePlan {
        let rule = |&(priority, to, mark): &(u32, &str, u32)| ForeignRule {
            priority,
            to: to.parse().unwrap(),
            mark,
            table: 52,
        };
        RulePlan::new(&rules.iter().map(rule).collect::<Vec<_>>(), 0x1000)
    }

    fn guard(plan: &RulePlan, pods: &str) -> Option<Rule> {
        plan.for_destinations(pods.parse().unwrap()).map(|item| if let Item::Rule(it) = item { it } else { panic!() })
    }

    #[test]
    fn berth_stands_ahead_of_every_broad_rule() {
        for (theirs, ours) in [(5270, 5000), (5000, 4999), (100, 99), (1, 0), (0, 0)] {
            assert_eq!(
                guard(&plan(&[(32765, "0.0.0.0/0", 0), (theirs, "10.0.0.0/8", 0)]), "10.1.0.0/24").unwrap().priority,
                ours
            );
        }
    }

    #[test]
    fn a_rule_for_a_mark_a_narrow_range_or_the_other_family_is_no_contest() {
        let plan = plan(&[(10, "0.0.0.0/0", 1), (20, "10.244.2.0/24", 0), (40000, "0.0.0.0/0", 2), (6000, "::/0", 0)]);
        assert_eq!(guard(&plan, "10.244.1.0/24"), None);
        let rule = guard(&plan, "fd00:1::/64").unwrap();
        assert_eq!((rule.priority, rule.unless_marked), (5000, 1));
    }

    #[test]
    fn the_rule_for_sources_stands_ahead_of_any_that_could_route_to_a_node() {
        for (to, table) in [("0.0.0.0/0", MAIN_TABLE), ("192.0.2.0/24", 52)] {
            let plan = RulePlan::new(&[ForeignRule { priority: 100, to: to.parse().unwrap(), mark: 0, table }], 1);
            assert!(matches!(plan.for_sources("10.1.0.0/24".parse().unwrap()), Item::Rule(Rule { priority: 99, .. })));
            assert_eq!(guard(&plan, "10.1.0.0/24"), None);
        }
    }

    #[test]
    fn a_mark_rule_keeps_its_packets_and_not_kube_proxys() {
        for (mark, spared) in [(0x3, 0x2), (0x4001, 0x1), (0xca6c, 0x8000)] {
            let plan = plan(&[(100, "0.0.0.0/0", 0), (200, "0.0.0.0/0", mark)]);
            assert_eq!(guard(&plan, "10.1.0.0/24").unwrap().unless_marked, spared);
        }
    }

    #[test]
    fn neighbouring_blocks_share_a_rule() {
        let plan = plan(&[(100, "0.0.0.0/0", 0)]);
        assert_eq!(guard(&plan, "10.244.1.0/24"), guard(&plan, "10.244.200.0/24"));
        assert_eq!(guard(&plan, "10.0.0.0/12").unwrap().net.to_string(), "10.0.0.0/12");
    }
}
