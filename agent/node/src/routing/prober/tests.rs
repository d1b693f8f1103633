//! The prober against a model of the network.

use std::{collections::BTreeSet, net::Ipv4Addr};

use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    OwnFirewall,
    PeerRejects,
    NarrowLink,
    NarrowLinkThatSaysSo,
    DropsPodAddresses,
    DropsPodsAndTunnel,
    Off,
    OldRelease,
}

struct Network {
    faults: BTreeMap<String, Fault>,
    tunnelled: BTreeSet<String>,
}

fn name(number: u16) -> String {
    format!("{number:05}")
}

fn number(address: IpAddr) -> u16 {
    berth_proto::net::number(address) as u16
}

fn address(network: u8, number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    Ipv4Addr::new(network, 0, high, low).into()
}

impl Peers for Network {
    fn count(&self) -> usize {
        self.faults.len()
    }

    fn after(&self, name: &str) -> Option<&str> {
        self.faults.keys().find(|it| it.as_str() > name).or(self.faults.keys().next()).map(String::as_str)
    }

    fn target(&self, name: &str) -> Option<Target> {
        let (number, is_tunnelled) = (name.parse().ok()?, self.tunnelled.contains(name));
        let paths = vec![Path { from: address(10, 0), to: address(10, number), mtu: 1500, is_tunnelled }];
        Some(Target { addresses: vec![address(172, number)], paths, spare_endpoint: Some(address(172, number)) })
    }
}

struct Rig {
    network: Network,
    prober: Prober,
    now: Instant,
    most_sent: usize,
}

impl Rig {
    fn new(faults: impl IntoIterator<Item = Fault>) -> Self {
        let network = Network { faults: (1..).map(name).zip(faults).collect(), tunnelled: BTreeSet::new() };
        Self { network, prober: Prober::default(), now: Instant::now(), most_sent: 0 }
    }

    fn fault(&self, address: IpAddr) -> Fault {
        self.network.faults[&name(number(address))]
    }

    /// `loses` drops whole rounds at random.
    fn step(&mut self, loses: bool) -> State {
        self.now += ROUND;
        let actions = self.prober.tick(&self.network, self.now);
        self.most_sent = self.most_sent.max(actions.len());
        for action in actions {
            match action {
                Action::Send(probe) => self.carry(probe, loses),
                Action::SendThroughTunnel(_, probe) => {
                    if !loses && ![Fault::Off, Fault::DropsPodsAndTunnel].contains(&self.fault(probe.to)) {
                        self.reply(probe, Signal::Probe(Purpose::TrialAnswer), probe.to);
                    }
                }
                Action::Knock(name, address) => self.prober.see_knock(&name, self.fault(address) != Fault::Off),
                Action::MoveToTunnel(name) => assert!(self.network.tunnelled.insert(name), "it moved twice"),
            }
        }
        self.prober.state(4789, self.now)
    }

    fn carry(&mut self, probe @ Probe { from, to, token, .. }: Probe, loses: bool) {
        let (fault, node) = (self.fault(to), address(172, number(to)));
        if fault != Fault::OwnFirewall {
            self.prober.see(Sighting { signal: Signal::Probe(Purpose::Test), token, from, to, device: None }, true);
        }
        match fault {
            _ if loses => {}
            Fault::OwnFirewall | Fault::Off | Fault::DropsPodsAndTunnel => {}
            Fault::DropsPodAddresses if !self.network.tunnelled.contains(&name(number(to))) => {}
            Fault::NarrowLink if probe.size > 1400 => {}
            Fault::NarrowLinkThatSaysSo if probe.size > 1400 => self.reply(probe, Signal::TooBig, address(192, 1)),
            Fault::PeerRejects => self.reply(probe, Signal::Rejected, node),
            Fault::OldRelease => self.reply(probe, Signal::Unreachable, node),
            _ => self.reply(probe, Signal::Answer, to),
        }
    }

    fn reply(&mut self, probe: Probe, signal: Signal, from: IpAddr) {
        self.prober.see(Sighting { signal, token: probe.token, from, to: probe.from, device: Some(2) }, false);
    }

    /// The first fault within so many seconds.
    fn first_fault(&mut self, seconds: usize) -> Option<Reason> {
        (0..seconds).map(|_| self.step(false)).find(|state| !state.holds).map(|state| state.reason)
    }
}

#[test]
fn a_fault_of_the_whole_node_shows_within_30_seconds_at_the_same_rate_in_any_cluster_and_ends_with_it() {
    let cases = [
        (Fault::OwnFirewall, Reason::LocalFirewall),
        (Fault::PeerRejects, Reason::PeerFirewall),
        (Fault::NarrowLink, Reason::PacketTooBig),
        (Fault::DropsPodsAndTunnel, Reason::PodAddressesDropped),
        (Fault::Off, Reason::NoAnswer),
    ];
    for ((fault, reason), size) in cases.into_iter().flat_map(|case| [2, 5, 2000].map(|size| (case, size))) {
        let mut rig = Rig::new(vec![fault; size]);
        assert_eq!(rig.first_fault(30), Some(reason), "{fault:?} among {size}");
        assert!((0..100).all(|_| !rig.step(false).holds), "{fault:?} among {size} flaps");
        assert!(rig.most_sent <= 16, "{} in one round", rig.most_sent);
        rig.network.faults.values_mut().for_each(|fault| *fault = Fault::None);
        assert!((0..15).any(|_| rig.step(false).holds), "{fault:?} among {size} never ends");
    }
}

#[test]
fn one_pairs_fault_shows_within_a_sweep_and_names_the_peer() {
    let mut rig = Rig::new([vec![Fault::None; 299], vec![Fault::NarrowLink]].concat());
    assert_eq!(rig.first_fault(300 + 10), Some(Reason::PacketTooBig));
    assert!(rig.step(false).message.contains("node 00300 are lost"));
}

#[test]
fn a_peer_that_is_off_is_no_fault_until_kubernetes_has_had_time_to_say_so() {
    let mut rig = Rig::new([Fault::None, Fault::Off, Fault::Off]);
    assert_eq!(rig.first_fault(58), None);
    assert_eq!(rig.first_fault(10), Some(Reason::NoAnswer));
}

#[test]
fn where_the_link_drops_pod_addresses_the_node_moves_once_and_reports_no_fault() {
    let mut rig = Rig::new([Fault::DropsPodAddresses, Fault::None, Fault::OldRelease, Fault::NarrowLinkThatSaysSo]);
    assert_eq!(rig.first_fault(100), None);
    assert_eq!(rig.network.tunnelled, [name(1)].into());
    rig.network.faults.insert(name(1), Fault::DropsPodsAndTunnel);
    assert_eq!(rig.first_fault(30), Some(Reason::TunnelBlocked));
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn bursts_of_loss_are_no_fault_and_move_nothing(size in 1_usize..12, bursts in prop::collection::vec(0_usize..7, 1..20)) {
        let mut rig = Rig::new(vec![Fault::None; size]);
        for burst in bursts {
            for loses in [vec![true; burst], vec![false; 6]].concat() {
                prop_assert!(rig.step(loses).holds);
            }
        }
        prop_assert!(rig.network.tunnelled.is_empty());
    }
}
