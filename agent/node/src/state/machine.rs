//! Gives each event to the feature that it concerns, and carries the features' signals to each other.

use std::time::{Duration, Instant};

use berth_dataplane::netlink::monitor::Change;
use berth_ipam::{Ledger, Pods, supply};
use berth_proto::wire::{Code, Request};

use super::{
    admission::Admission,
    context::{Context, Signal, Timer},
    effect::Effect,
    event::Event,
};
use crate::{
    attachments::{
        Attachments,
        flushes::Flushes,
        isolation::PolicyAtBoot,
        messages::{CallId, Stage, VethJob, Wait},
    },
    blocks::{Blocks, BlocksAtBoot, messages::BlockEvent, reserved::Reserved},
    claims::{Claims, messages::ClaimEvent},
    cluster::event::ClusterEvent,
    egress::{Egress, EgressAtBoot},
    health::update::Update,
    routing::messages::{PodMtu, RoutingCommand, RoutingReport},
    store::messages::{Note, Notes, StoreEvent},
};

const TICK: Duration = Duration::from_millis(500);
const AUDIT: Duration = Duration::from_secs(300);

/// What the node starts from.
pub struct Boot {
    /// It already agrees with the kernel on which attachments are live.
    pub ledger: Ledger,
    pub notes: Notes,
    pub blocks: BlocksAtBoot,
    pub growth: supply::Settings,
    /// None if the agent does not deal with network policy.
    pub policy: Option<PolicyAtBoot>,
    /// The same for egress policy.
    pub egress: Option<EgressAtBoot>,
}

pub struct NodeState {
    cx: Context,
    attachments: Attachments,
    flushes: Flushes,
    blocks: Blocks,
    reserved: Reserved,
    claims: Claims,
    egress: Egress,
    /// The unfinished Pods on this node, once they are listed.
    pods: Option<Pods>,
    /// None until the host has been surveyed.
    mtu: Option<PodMtu>,
    are_rules_in_force: bool,
    is_standalone: bool,
    has_started: bool,
}

impl NodeState {
    pub fn start(boot: Boot, now: Instant) -> (Self, Vec<Effect>) {
        let Boot { ledger, notes, blocks, growth, policy, egress } = boot;
        let (mut cx, is_standalone) = (Context::new(ledger, now), matches!(blocks, BlocksAtBoot::Standalone(_)));
        let mut state = Self {
            blocks: Blocks::start(growth, blocks, notes.node, notes.blocks, &mut cx),
            attachments: Attachments::start(policy, &mut cx),
            flushes: Flushes::default(),
            reserved: Reserved::new(notes.allocations),
            claims: Claims::new(is_standalone),
            egress: Egress::start(egress, &mut cx),
            pods: None,
            mtu: None,
            are_rules_in_force: false,
            is_standalone,
            has_started: false,
            cx,
        };
        state.cx.after(TICK, Timer::Tick);
        state.cx.after(AUDIT, Timer::Audit);
        let effects = state.finish(true);
        (state, effects)
    }

    /// When to send [`Event::Timer`].
    pub fn next_timer(&self) -> Option<Instant> {
        self.cx.timers.next_due()
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Effect> {
        let cx = &mut self.cx;
        cx.now = now;
        // These are frequent, and change the blocks' counts only by way of the ledger's journal.
        let is_routine = matches!(
            event,
            Event::Call(..)
                | Event::Kernel(_)
                | Event::Veth(_)
                | Event::NetworkPolicy(_)
                | Event::EgressWritten(_)
                | Event::Egress(_)
        );
        match event {
            Event::Call(call, request) => self.accept(call, request),
            Event::Cluster(event) => self.see_cluster(event),
            Event::Kernel(change) => self.see_kernel(&change),
            Event::Veth(event) => self.attachments.handle(event, cx),
            Event::Store(event) => self.see_store(&event),
            Event::Routing(report) => self.see_routing(report),
            Event::Flushed => self.flushes.finish(cx),
            Event::Contacted(address) => self.flushes.add(address.into(), cx),
            Event::RulesInForce(are_in_force) => {
                self.are_rules_in_force = are_in_force;
                cx.emit(Effect::Routing(RoutingCommand::RulesInForce(are_in_force)));
                cx.signal(Signal::Wake(Wait::Rules));
            }
            Event::BarrierPassed(ticket) => self.claims.pass_barrier(ticket, cx),
            Event::PolicyAccepted(policy) => _ = cx.store.note(Note::Policy(policy)),
            Event::NetworkPolicy(event) => self.attachments.see_policy(event, cx),
            Event::Egress(event) => self.egress.handle(event, cx),
            Event::EgressWritten(ticket) => self.egress.see_written(ticket, cx),
            Event::Timer => self.run_timer(),
        }
        self.finish(!is_routine)
    }

    fn accept(&mut self, call: CallId, request: Request) {
        let cx = &mut self.cx;
        match request {
            Request::Add(add) => self.attachments.add(call, add, cx),
            Request::Del { key } => self.attachments.del(call, key, cx),
            Request::Gc { valid, network } => self.attachments.gc(call, valid, &network, cx),
            Request::Check { key } => self.attachments.check(call, &key, cx),
            // CNI's STATUS. The server answers the other requests itself.
            _ => {
                let lack = self.blocks.lacks_block(&cx.ledger);
                cx.emit(Effect::Answer(call, lack.map_or(Ok(None), |it| Err(Code::UNAVAILABLE.because(it.message)))));
            }
        }
    }

    fn see_cluster(&mut self, event: ClusterEvent) {
        let cx = &mut self.cx;
        match event {
            ClusterEvent::Local(facts) => self.blocks.set_local(facts, cx),
            ClusterEvent::Peers(peers) => cx.emit(Effect::Routing(RoutingCommand::Peers(peers))),
            ClusterEvent::Peer(name, facts) => cx.emit(Effect::Routing(RoutingCommand::Peer(name, facts))),
            ClusterEvent::Claims(ClaimEvent::Allocations(all)) => self.reserved.set_allocations(all, cx),
            ClusterEvent::Claims(ClaimEvent::Allocation(name, span)) => self.reserved.set_allocation(name, span, cx),
            ClusterEvent::Claims(event) => {
                if let ClaimEvent::ThisNode(node) = &event {
                    self.blocks.set_node_name(&node.name);
                }
                self.claims.handle(event, cx);
            }
            ClusterEvent::Blocks(BlockEvent::Pods(pods)) => {
                pods.replace(self.pods.get_or_insert_default());
                self.see_pods();
            }
            ClusterEvent::Blocks(BlockEvent::Pod(name, pod)) => {
                if let Some(pods) = &mut self.pods {
                    pods.remove(&name);
                    pods.extend(pod.map(|pod| (name, pod)));
                }
                self.see_pods();
            }
            ClusterEvent::Blocks(event) => self.blocks.handle(event, &self.reserved, cx),
        }
    }

    fn see_pods(&mut self) {
        self.cx.signal(Signal::Wake(Wait::Pod));
        self.blocks.review_soon(&mut self.cx);
    }

    fn see_kernel(&mut self, change: &Change) {
        self.attachments.see_kernel(change, &mut self.cx);
    }

    fn see_store(&mut self, event: &StoreEvent) {
        self.cx.store.see(event);
        self.attachments.see_store(event, &mut self.cx);
        self.blocks.see_store(event, &mut self.cx);
    }

    fn see_routing(&mut self, report: RoutingReport) {
        match report {
            RoutingReport::Surveyed { blocks, held } => self.reserved.set_survey(blocks, held, &mut self.cx),
            RoutingReport::Egress(routed) => self.egress.see_routed(routed, &mut self.cx),
            RoutingReport::Served(served) => self.claims.set_served(served, &mut self.cx),
            RoutingReport::Mtu(mtu) => self.mtu = Some(mtu),
            RoutingReport::Fallback(fallback) => _ = self.cx.store.note(Note::Fallback(fallback)),
        }
        self.cx.signal(Signal::Wake(Wait::Survey));
    }

    /// One timer at a time, so that a burst of them lets calls in between.
    fn run_timer(&mut self) {
        let cx = &mut self.cx;
        match cx.timers.pop_due(cx.now) {
            Some(Timer::Tick) => {
                cx.show(Update::Alive("event loop"));
                cx.emit(Effect::Veth(VethJob::ListTombstones));
                cx.store.retry();
                cx.after(TICK, Timer::Tick);
                self.blocks.review(self.pods.as_ref(), &self.reserved, cx);
            }
            Some(Timer::Audit) => {
                self.attachments.check_all(cx);
                cx.after(AUDIT, Timer::Audit);
            }
            Some(Timer::Check(key)) => self.attachments.check_now(&key, cx),
            Some(Timer::AddTimeout(call)) => self.attachments.time_out(call, cx),
            Some(Timer::ReviewBlocks) => self.blocks.review(self.pods.as_ref(), &self.reserved, cx),
            Some(Timer::Flush) => self.flushes.start(cx),
            None => {}
        }
    }

    /// Delivers the signals, lets the ADDs that they woke try again, and saves what has changed.
    fn finish(&mut self, may_change_status: bool) -> Vec<Effect> {
        loop {
            while let Some(signal) = self.cx.next_signal() {
                self.deliver(signal);
            }
            if !self.admit_next() {
                break;
            }
        }
        let cx = &mut self.cx;
        let batch = cx.store.take_batch(&mut cx.ledger.journal);
        if may_change_status || batch.is_some() {
            self.blocks.show_status(cx);
        }
        batch.into_iter().for_each(|batch| cx.emit(Effect::Save(batch)));
        if !self.has_started && self.reserved.is_surveyed() && self.attachments.are_all_checked() {
            self.has_started = true;
            cx.emit(Effect::Started);
        }
        cx.take_effects()
    }

    fn deliver(&mut self, signal: Signal) {
        let cx = &mut self.cx;
        match signal {
            Signal::Wake(wait) => self.attachments.wake(wait),
            Signal::AttachmentChanged(key) => {
                let stage = self.attachments.stage(&key);
                self.claims.reconcile(&key, &stage, cx);
                if matches!(stage, Stage::Absent) {
                    self.egress.forget(&key, cx);
                }
            }
            Signal::AddEnded(key) => self.claims.end_take(&key),
            Signal::HoldLost(key, range) => self.attachments.cut_off(&key, range, cx),
            Signal::Stale(range) => self.flushes.add(range, cx),
            Signal::BlocksChanged => {
                cx.emit(Effect::Routing(self.blocks.for_routing(cx)));
                self.reserved.follow_blocks(cx);
                self.attachments.show_all(cx);
            }
        }
    }

    /// Returns whether an ADD was ready to try.
    fn admit_next(&mut self) -> bool {
        let mut admission = Admission {
            pods: self.pods.as_ref(),
            is_standalone: self.is_standalone,
            are_rules_in_force: self.are_rules_in_force,
            is_removing: self.attachments.is_removing(),
            mtu: self.mtu.as_ref(),
            blocks: &mut self.blocks,
            reserved: &self.reserved,
            claims: &mut self.claims,
            egress: &mut self.egress,
            flushes: &mut self.flushes,
        };
        self.attachments.admit_next(&mut self.cx, |add, cx| admission.admit(add, cx))
    }
}
