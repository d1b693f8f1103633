//! Follows one packet through a chain's rules, as far as berth understands them.

use std::{io, net::IpAddr, rc::Rc};

use berth_proto::net::Family;

use super::rule::{Action, Rule, Test};

const ANY_VETH: &str = "berth0000000000";
/// The kernel allows no deeper jumps in nftables, and no loops.
const MAX_DEPTH: usize = 16;
/// Chains that many others call could otherwise be walked without end.
const MAX_RULES: usize = 200_000;

/// A packet that the node forwards. Its protocol, ports, marks and state are unknown.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub from: &'a str,
    pub to: &'a str,
}

impl<'a> Packet<'a> {
    /// From a pod to the outside.
    pub fn from_pod(source: IpAddr, uplink: &'a str) -> Self {
        Self { source, destination: Family::of(source).far_away(), from: ANY_VETH, to: uplink }
    }

    pub fn reply(self) -> Self {
        Self { source: self.destination, destination: self.source, from: self.to, to: self.from }
    }

    /// None if the test depends on something that is not known, such as a port.
    fn passes(&self, test: &Test) -> Option<bool> {
        let is_named = |name: &str, start: &[u8]| name.bytes().chain([0; 16]).zip(start).all(|(a, b)| a == *b);
        Some(match test {
            Test::To(net) => net.contains(&self.destination),
            Test::NotTo(net) => !net.contains(&self.destination),
            Test::From(net) => net.contains(&self.source),
            Test::NotToNode => true,
            Test::Not(test) => !self.passes(test)?,
            Test::Family(family) => family.has(self.source),
            Test::In(start) => is_named(self.from, start),
            Test::Out(start) => is_named(self.to, start),
            Test::Other => return None,
        })
    }
}

/// What the rules do with the packet.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    /// The chain and the action of the rule that decided. None leaves it to the policy.
    pub rule: Option<(String, Action)>,
    /// False if a rule that may or may not match could have accepted the packet earlier.
    pub certain: bool,
    /// The chain of a rule that drops some of the packets to this very destination, as by their port.
    pub drops_some: Option<String>,
}

pub type Reader<'a> = dyn FnMut(&str) -> io::Result<Rc<[Rule]>> + 'a;

pub fn walk(packet: Packet, chain: &str, rules: &[Rule], read: &mut Reader) -> io::Result<Outcome> {
    let end = Outcome { rule: None, certain: true, drops_some: None };
    let mut walker = Walker { packet, read, end, left: MAX_RULES };
    walker.follow(chain, rules, true, 0)?;
    Ok(walker.end)
}

struct Walker<'a, 'b> {
    packet: Packet<'a>,
    read: &'a mut Reader<'b>,
    end: Outcome,
    left: usize,
}

impl Walker<'_, '_> {
    /// `reached` is false if an earlier rule may or may not have kept the packet from this chain.
    fn follow(&mut self, chain: &str, rules: &[Rule], mut reached: bool, depth: usize) -> io::Result<()> {
        for rule in rules {
            if self.left == 0 || depth > MAX_DEPTH {
                self.end.certain = false;
                break;
            }
            self.left -= 1;
            let results = || rule.tests.iter().map(|test| self.packet.passes(test));
            if results().any(|result| result == Some(false)) {
                continue;
            }
            let matches = results().all(|result| result.is_some());
            match &rule.action {
                Action::Jump(next) => {
                    let rules = (self.read)(next)?;
                    self.follow(next, &rules, reached && matches, depth + 1)?;
                }
                Action::Return if matches => break,
                Action::Return => reached = false,
                // What berth cannot read may be a verdict map.
                Action::Other => self.end.certain &= matches,
                action if reached && matches => self.end.rule = Some((chain.into(), action.clone())),
                Action::Accept => self.end.certain = false,
                Action::Drop if reached && rule.tests.iter().any(|test| matches!(test, Test::To(_))) => {
                    self.end.drops_some.get_or_insert_with(|| chain.into());
                }
                Action::Drop | Action::Masquerade | Action::Snat => {}
            }
            if self.end.rule.is_some() {
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Line<'a> = (&'a [Test], Action);

    fn end(base: &[Line], other: &[Line]) -> (Option<Action>, bool) {
        let rules = |lines: &[Line]| -> Rc<[Rule]> {
            lines.iter().map(|(tests, action)| Rule { tests: tests.to_vec(), action: action.clone(), id: 0 }).collect()
        };
        let (source, destination) = ([10, 244, 1, 5].into(), [10, 9, 0, 1].into());
        let packet = Packet { source, destination, from: "berth01", to: "eth0" };
        let end = walk(packet, "base", &rules(base), &mut |_| Ok(rules(other))).unwrap();
        (end.rule.map(|(_, action)| action), end.certain)
    }

    fn jump() -> Action {
        Action::Jump("other".into())
    }

    #[test]
    fn rules_for_other_devices_and_addresses_leave_the_packet_to_the_policy() {
        let docker = [Test::Out(b"docker0\0".into()), Test::Other];
        let (exact, elsewhere) = ([Test::Out(b"eth\0".into())], [Test::From("172.17.0.0/16".parse().unwrap())]);
        let rules = [(&docker[..], Action::Accept), (&exact, Action::Accept), (&elsewhere, Action::Drop)];
        assert_eq!(end(&[(&[], jump())], &rules), (None, true));
    }

    #[test]
    fn an_accept_that_may_match_makes_a_later_drop_uncertain() {
        assert_eq!(end(&[(&[Test::Other], Action::Accept), (&[], Action::Drop)], &[]), (Some(Action::Drop), false));
        assert_eq!(end(&[(&[Test::In(b"berth".into())], Action::Drop)], &[]), (Some(Action::Drop), true));
    }

    #[test]
    fn kube_proxys_masquerade_of_marked_packets_decides_nothing_and_ip_masq_agents_does() {
        let marked = [(&[Test::Other][..], Action::Return), (&[], Action::Other), (&[], Action::Masquerade)];
        assert_eq!(end(&[(&[], jump())], &marked), (None, true));
        let old = [(&[Test::To("10.0.0.0/16".parse().unwrap())][..], Action::Return), (&[], Action::Masquerade)];
        assert_eq!(end(&[(&[Test::NotToNode], jump())], &old), (Some(Action::Masquerade), true));
    }

    #[test]
    fn endless_jumps_end_in_doubt() {
        assert_eq!(end(&[(&[], jump())], &[(&[], jump()), (&[], jump()), (&[], jump())]), (None, false));
    }
}
