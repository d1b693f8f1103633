//! A node between a scheduler that sees its capacity late and a pool that answers late.

use berth_proto::attachment::{Attachment, Key, PodRef, Sandbox};
use proptest::prelude::*;

use super::*;
use crate::{PodNeed, Pods};

const POD_CIDR: &str = "10.244.0.0/28";
const DELAY: Duration = Duration::from_secs(60);

pub(super) fn key(pod: u32) -> Key {
    Key { container_id: pod.to_string(), ifname: "eth0".into() }
}

/// The `index`th block of eight addresses.
pub(super) fn block(family: Family, index: u32) -> IpNet {
    let first = family.pick(0x6440_0000, 0xfd00 << 112) + u128::from(index) * 8;
    IpNet::new_assert(family.address(first), family.pick(29, 125))
}

/// Returns whether the pod got its addresses.
pub(super) fn attach(ledger: &mut Ledger, pod: u32, name: Option<PodRef>) -> bool {
    let Ok(addresses) = ledger.pick(&[]) else { return false };
    let sandbox = Sandbox { pod: name, ..Sandbox::default() };
    !addresses.is_empty()
        && ledger.attach(Attachment { key: key(pod), addresses, claimed: Vec::new(), mtu: 1500, sandbox }).is_ok()
}

struct Rig {
    ledger: Ledger,
    supply: Supply,
    pods: Pods,
    families: BTreeSet<Family>,
    unwanted: BTreeSet<IpNet>,
    advertised: Option<u64>,
    now: Instant,
    granted: u32,
    returned: u32,
}

impl Rig {
    fn new(spare: u32, families: &[Family]) -> Self {
        Self {
            ledger: Ledger::default(),
            supply: Supply::new(Settings { spare, return_delay: DELAY }),
            pods: Pods::new(),
            families: families.iter().copied().collect(),
            unwanted: BTreeSet::new(),
            advertised: None,
            now: Instant::now(),
            granted: 0,
            returned: 0,
        }
    }

    fn load(&self) -> Load {
        Load::of(&self.pods, &self.ledger)
    }

    /// Decides, and gives up what is releasable.
    fn review(&mut self) -> Decision {
        let facts = Facts {
            load: self.load(),
            families: &self.families,
            unwanted: &self.unwanted,
            advertised: self.advertised,
        };
        let decision = self.supply.decide(&mut self.ledger, &facts, self.now);
        decision.releasable.iter().for_each(|cidr| self.ledger.remove_block(*cidr));
        self.returned += decision.releasable.len() as u32;
        decision
    }

    fn grant(&mut self, family: Family) {
        if self.review().lacking.contains_key(&family) {
            self.granted += 1;
            assert!(self.ledger.add_pooled(block(family, self.granted)));
        }
    }

    fn advertise(&mut self) -> u64 {
        let capacity = self.review().capacity;
        *self.advertised.insert(capacity)
    }

    fn bind(&mut self, pod: u32, request: u64) {
        let need = PodNeed { uid: pod.to_string(), request, uses_block: true, ..PodNeed::default() };
        self.pods.insert(("default".into(), pod.to_string()), need);
    }

    fn start(&mut self, pod: u32) -> bool {
        let name = PodRef { namespace: "default".into(), name: pod.to_string(), uid: pod.to_string() };
        self.ledger.get(&key(pod)).is_some() || attach(&mut self.ledger, pod, Some(name))
    }

    fn end(&mut self, pod: u32) {
        self.ledger.detach(&key(pod));
        self.pods.remove(&("default".into(), pod.to_string()));
    }

    /// Runs exactly `count` pods for `seconds`, with a prompt pool and API.
    fn run(&mut self, count: u32, seconds: u32) {
        (count..self.pods.len() as u32).for_each(|pod| self.end(pod));
        for pod in self.pods.len() as u32..count {
            self.grant(Family::V4);
            self.bind(pod, 1);
            assert!(self.start(pod));
        }
        for _ in 0..seconds {
            self.grant(Family::V4);
            self.advertise();
            self.now += Duration::from_secs(1);
        }
    }
}

#[test]
fn the_capacity_is_a_total_that_only_uncounted_addresses_lower() {
    let mut node = Rig::new(1, &Family::BOTH);
    node.ledger.set_blocks(&[POD_CIDR, "fd00::/64"].map(|cidr| cidr.parse().unwrap()));
    assert_eq!(node.advertise(), 14, "the scarcer family");
    node.bind(0, 1);
    assert_eq!(node.advertise(), 14);
    node.start(0);
    assert_eq!(node.advertise(), 14);
    node.bind(1, 0);
    assert_eq!(node.advertise(), 13, "a pod without the request, even before it starts");
    node.start(1);
    assert_eq!(node.advertise(), 13);
    node.ledger.set_foreign([([10, 244, 0, 9].into(), "a bridge".into())].into());
    assert_eq!(node.advertise(), 12);
    node.pods.values_mut().next().unwrap().uid = "successor".into();
    assert_eq!(node.advertise(), 11, "a sandbox that outlives its Pod");
    node.bind(2, 500);
    assert_eq!((node.advertise(), node.load().owed), (501, 17), "never less than is requested");
}

#[test]
fn a_block_goes_only_after_the_delay_and_once_the_api_has_the_lower_capacity() {
    let mut node = Rig::new(4, &[Family::V4]);
    node.run(10, 1);
    node.run(2, 60);
    assert_eq!(node.advertised, Some(16));
    assert_eq!(node.review().capacity, 8);
    node.now += DELAY * 10;
    assert_eq!(node.review().releasable, []);
    node.run(2, 11);
    assert_eq!(node.returned, 0);
    assert_eq!(node.review().releasable, [block(Family::V4, 2)]);
}

#[test]
fn pods_that_arrive_while_a_block_drains_get_it_back() {
    let mut node = Rig::new(4, &[Family::V4]);
    node.run(10, 1);
    node.run(2, 65);
    assert_eq!(node.advertised, Some(8));
    node.run(6, 100);
    assert_eq!((node.advertised, node.granted, node.returned), (Some(16), 2, 0));
}

#[derive(Clone, Debug)]
enum Op {
    Schedule(u32),
    Start(u32),
    End(u32),
    EndAll,
    Grant(Family),
    Advertise,
    Wait(u64),
    Drain(bool),
    Restart,
}

fn ops() -> impl Strategy<Value = Vec<Op>> {
    let op = prop_oneof![
        12 => (0..40_u32).prop_map(Op::Schedule),
        8 => (0..40_u32).prop_map(Op::Start),
        4 => (0..40_u32).prop_map(Op::End),
        1 => Just(Op::EndAll),
        4 => any::<bool>().prop_map(|is_v4| Op::Grant(Family::BOTH[usize::from(is_v4)])),
        3 => Just(Op::Advertise),
        4 => (1..90_u64).prop_map(Op::Wait),
        1 => any::<bool>().prop_map(Op::Drain),
        1 => Just(Op::Restart),
    ];
    proptest::collection::vec(op, 1..150)
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn every_scheduled_pod_gets_its_addresses_and_no_more_is_promised_than_is_held(spare in 1..10_u32, ops in ops()) {
        let (mut node, pod_cidr) = (Rig::new(spare, &Family::BOTH), POD_CIDR.parse().unwrap());
        node.ledger.set_blocks(&[pod_cidr]);
        for op in ops {
            match op {
                Op::Schedule(pod) if node.load().requested < node.advertised.unwrap_or(0) => node.bind(pod, 1),
                Op::Start(pod) if node.pods.contains_key(&("default".into(), pod.to_string())) => {
                    prop_assert!(node.start(pod));
                    prop_assert_eq!(node.ledger.get(&key(pod)).unwrap().addresses.len(), 2);
                }
                Op::Schedule(_) | Op::Start(_) => {}
                Op::End(pod) => node.end(pod),
                Op::EndAll => (0..40).for_each(|pod| node.end(pod)),
                Op::Grant(family) => node.grant(family),
                Op::Advertise => _ = node.advertise(),
                Op::Wait(seconds) => node.now += Duration::from_secs(seconds),
                Op::Drain(drains) => node.unwanted = drains.then_some(pod_cidr).into_iter().collect(),
                Op::Restart => node.supply = Supply::new(node.supply.settings),
            }
            let (capacity, load) = (node.review().capacity, node.load());
            prop_assert!(capacity >= load.requested);
            prop_assert!(node.ledger.attachments().all(|it| node.ledger.stranded(it).is_none()));
            let promised = capacity.max(node.advertised.unwrap_or(0)) - load.requested + load.owed;
            for family in Family::BOTH {
                let blocks = node.ledger.blocks().iter().filter(|block| block.family() == family);
                prop_assert!(u128::from(promised) <= blocks.map(|block| block.free()).sum());
            }
        }
    }

    #[test]
    fn a_load_that_comes_back_within_the_delay_moves_no_block(
        spare in 1..10_u32, peak in 0..24_u32, dips in proptest::collection::vec((0..24_u32, 1..60_u32), 1..3),
    ) {
        let mut node = Rig::new(spare, &[Family::V4]);
        node.run(peak, 3);
        let settled = (node.granted, node.advertised);
        for (dip, seconds) in dips {
            node.run(dip.min(peak), seconds);
            prop_assert_eq!((node.granted, node.advertised), settled);
            node.run(peak, 1);
        }
        prop_assert_eq!((node.granted, node.returned), ((peak + spare).div_ceil(8), 0));
    }

    #[test]
    fn a_load_that_stays_low_leaves_just_enough_and_takes_nothing_back(spare in 1..10_u32, peak in 0..24_u32, low in 0..24_u32) {
        let mut node = Rig::new(spare, &[Family::V4]);
        node.run(peak.max(low), 3);
        let granted = node.granted;
        node.run(low, 80);
        prop_assert_eq!((node.granted, node.granted - node.returned), (granted, (low + spare).div_ceil(8)));
    }
}
