//! Single orders of events. `simulation` tries the others at random.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_dataplane::netlink::monitor::Change;
use berth_ipam::Ledger;
use berth_proto::{
    attachment::{Key, Sandbox},
    wire::{Add, Attached, Code, Request},
};
use ipnet::IpNet;

use super::{Boot, Effect, Event, NodeState};
use crate::{
    attachments::messages::{Answer, CallId, Probe, VethEvent, VethJob, Wait},
    blocks::BlocksAtBoot,
    claims::messages::{ClaimEvent, ClaimFacts, ClaimName, Hold, NodeId},
    cluster::event::ClusterEvent,
    routing::{
        messages::{PodMtu, RoutingReport},
        peers::NodeFacts,
    },
    store::messages::{Notes, StoreEvent},
};

const CALL: CallId = CallId(1);
const INDEX: u32 = 7;

fn key(id: &str) -> Key {
    Key { container_id: id.into(), ifname: "eth0".into() }
}

fn answer(effects: &[Effect]) -> Option<&Answer> {
    effects.iter().find_map(|effect| if let Effect::Answer(_, answer) = effect { Some(answer) } else { None })
}

fn wait(effects: &[Effect]) -> Option<Wait> {
    effects.iter().rev().find_map(|effect| if let Effect::Waiting(_, wait) = effect { Some(*wait) } else { None })
}

fn flushes(effects: &[Effect]) -> bool {
    effects.iter().any(|effect| matches!(effect, Effect::Flush { .. }))
}

struct Rig {
    state: NodeState,
    now: Instant,
}

impl Rig {
    /// A node with one block, which lacks only its masquerade rules.
    fn without_rules(block: &str) -> Self {
        let (now, blocks): (_, Vec<IpNet>) = (Instant::now(), vec![block.parse().unwrap()]);
        let node = BlocksAtBoot::Standalone(NodeFacts { addresses: Vec::new(), blocks: blocks.clone() });
        let boot = Boot {
            ledger: Ledger::restore(&[]),
            notes: Notes::default(),
            blocks: node,
            growth: Default::default(),
            policy: None,
            egress: None,
        };
        let mut rig = Self { state: NodeState::start(boot, now).0, now };
        rig.handle(Event::Routing(RoutingReport::Mtu(PodMtu { without_ipv6: 1500, with_ipv6: Ok(1500) })));
        rig.handle(Event::Routing(RoutingReport::Surveyed { blocks, held: BTreeMap::new() }));
        assert!(flushes(&rig.pass(Duration::from_secs(1))), "a crash may have left conntrack entries");
        rig.handle(Event::Flushed);
        rig
    }

    fn new(block: &str) -> Self {
        let mut rig = Self::without_rules(block);
        rig.handle(Event::RulesInForce(true));
        rig
    }

    fn handle(&mut self, event: Event) -> Vec<Effect> {
        self.state.handle(event, self.now)
    }

    fn pass(&mut self, time: Duration) -> Vec<Effect> {
        self.now += time;
        let mut effects = Vec::new();
        while self.state.next_timer().is_some_and(|due| due <= self.now) {
            effects.extend(self.handle(Event::Timer));
        }
        effects
    }

    /// An ADD, up to its admission.
    fn begin_add(&mut self, id: &str) -> Vec<Effect> {
        let (sandbox, requested) = (Sandbox::default(), Vec::new());
        let add = Add { key: key(id), sandbox, requested, names_claims: false, lacks_annotations: false };
        self.handle(Event::Call(CALL, Request::Add(add)));
        let probe = Probe { has_veth: false, has_interface: Ok(false), tombstones: Vec::new() };
        self.handle(Event::Veth(VethEvent::Probed(key(id), Ok(probe))))
    }

    /// The rest of an admitted ADD, in which the disk syncs last and with this outcome.
    fn end_add(&mut self, admitted: &[Effect], synced: Result<(), String>) -> Vec<Effect> {
        let batch = admitted.iter().find_map(|it| if let Effect::Save(batch) = it { Some(batch.id) } else { None });
        assert!(!admitted.iter().any(|it| matches!(it, Effect::Veth(_))), "the record comes before the veth");
        let build = self.handle(Event::Store(StoreEvent::Written(batch.unwrap(), Ok(())))).into_iter().find_map(|it| {
            if let Effect::Veth(VethJob::Build { attachment, .. }) = it { Some(attachment) } else { None }
        });
        let (attachment, (host_interface, host_mac, pod_mac, gateways)) = (build.unwrap(), Default::default());
        let attached =
            Attached { addresses: attachment.addresses, host_interface, host_mac, pod_mac, mtu: 0, gateways };
        let built = self.handle(Event::Veth(VethEvent::Built(attachment.key, Ok((attached, INDEX)))));
        assert_eq!(answer(&built), None, "the answer waits for the disk");
        self.handle(Event::Store(StoreEvent::Synced(batch.unwrap(), synced)))
    }

    fn add(&mut self, id: &str) {
        let admitted = self.begin_add(id);
        assert!(matches!(answer(&self.end_add(&admitted, Ok(()))), Some(Ok(Some(_)))));
    }
}

#[test]
fn a_waiting_add_wakes_on_what_it_waits_for() {
    let mut rig = Rig::without_rules("10.0.0.0/24");
    assert_eq!(wait(&rig.begin_add("a")), Some(Wait::Rules));
    assert_eq!(wait(&rig.pass(Duration::from_secs(5))), None);
    assert_eq!(wait(&rig.handle(Event::RulesInForce(true))), Some(Wait::Disk));
}

#[test]
fn an_add_that_waits_too_long_says_for_what() {
    let mut rig = Rig::without_rules("10.0.0.0/24");
    rig.begin_add("a");
    let failure = answer(&rig.pass(Duration::from_secs(10))).cloned().unwrap().unwrap_err();
    assert_eq!(failure, Code::TRY_LATER.because(format!("still waiting for {}", Wait::Rules)));
}

#[test]
fn an_add_that_the_disk_fails_is_undone_before_its_answer() {
    let mut rig = Rig::new("10.0.0.0/24");
    let admitted = rig.begin_add("a");
    let failed = rig.end_add(&admitted, Err("no space left".into()));
    assert!(answer(&failed).is_none() && failed.iter().any(|it| matches!(it, Effect::Veth(VethJob::Delete(_)))));
    let deleted = rig.handle(Event::Veth(VethEvent::Deleted(key("a"), Ok(()))));
    assert_eq!(answer(&deleted), Some(&Err(Code::IO.because("no space left"))));
}

#[test]
fn a_del_waits_for_no_conntrack_flush_but_the_next_user_of_its_address_does() {
    let mut rig = Rig::new("10.0.0.0/30");
    rig.add("resident");
    rig.add("a");
    assert_eq!(answer(&rig.handle(Event::Call(CallId(2), Request::Del { key: key("a") }))), None);
    assert_eq!(wait(&rig.begin_add("b")), Some(Wait::Removal));
    let gone = rig.handle(Event::Kernel(Change::VethGone(INDEX)));
    assert_eq!((answer(&gone), wait(&gone), flushes(&gone)), (Some(&Ok(None)), Some(Wait::Flush), true));
    assert_eq!(wait(&rig.handle(Event::Flushed)), Some(Wait::Disk));
}

#[test]
fn a_del_under_way_holds_up_no_add() {
    let mut rig = Rig::new("10.0.0.0/24");
    rig.add("a");
    rig.handle(Event::Call(CallId(2), Request::Del { key: key("a") }));
    rig.add("b");
}

#[test]
fn a_released_claim_is_flushed_only_where_it_may_have_entries() {
    for (net, key, asks, is_flushed) in [
        ("192.0.2.9/32", key("a"), true, false),
        ("192.0.2.8/29", key("a"), false, true),
        ("192.0.2.8/29", key(""), false, false),
    ] {
        let (mut rig, net): (_, IpNet) = (Rig::new("10.0.0.0/24"), net.parse().unwrap());
        let node = |name: &str| NodeId { name: name.into(), uid: name.into() };
        let name = ClaimName { namespace: "shop".into(), name: "db".into() };
        let hold = Some(Hold { node: node("other"), key });
        let held = ClaimFacts { version: 1, net, hold, programmed: true, masquerade: true, announce: false };
        let free = ClaimFacts { version: 2, hold: None, ..held.clone() };
        let events = [
            ClaimEvent::ThisNode(node("own")),
            ClaimEvent::Claims(BTreeMap::from([(name.clone(), held)]).into()),
            ClaimEvent::Claim(name, Some(free)),
        ];
        let effects: Vec<_> =
            events.into_iter().flat_map(|it| rig.handle(Event::Cluster(ClusterEvent::Claims(it)))).collect();
        assert_eq!(effects.iter().any(|it| matches!(it, Effect::AskContacted(_))), asks, "{net}");
        assert_eq!(flushes(&rig.pass(Duration::from_secs(1))), is_flushed, "{net}");
        if asks {
            rig.handle(Event::Contacted(net.addr()));
            assert!(flushes(&rig.pass(Duration::from_secs(1))));
        }
    }
}
