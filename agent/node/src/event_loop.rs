//! Feeds events to the node's state, and passes its effects on to the threads that carry them out.
//!
//! It makes no call that could wait for the disk or the kernel.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    os::fd::OwnedFd,
    sync::{Arc, mpsc},
    time::Instant,
};

use anyhow::Result;
use berth_dataplane::{conntrack, inspect::sets, netlink::Namespace};
use berth_proto::{reason::Reason, wire::Request};
use ipnet::IpNet;
use tokio::{
    runtime::Handle,
    sync::{mpsc::UnboundedSender, oneshot},
};
use tracing::{Span, field};

use crate::{
    attachments::{
        messages::{Answer, CallId, VethJob, Wait},
        priority::Urgency,
        veths::{CallFiles, Veths},
    },
    channels::{Channels, LoopInput, RoutingInput},
    cluster::command::ApiCommand,
    history, network_policy, rules,
    state::{Effect, Event, NodeState},
    store::messages::Batch,
    thread::receive_until,
};

/// A call of the plugin that has no answer yet.
struct Call {
    reply: oneshot::Sender<Answer>,
    passed: Option<Arc<OwnedFd>>,
    namespace: Option<Namespace>,
    span: Span,
    /// While an ADD is at work, and does not wait for something that may take long.
    urgency: Option<Urgency>,
}

/// Where effects go.
pub struct Outlets {
    pub channels: Channels,
    pub veths: Veths,
    pub store: mpsc::Sender<Batch>,
    /// None without a cluster.
    pub api: Option<UnboundedSender<ApiCommand>>,
    pub network_policy: network_policy::Handle,
    pub history: Option<history::Handle>,
    pub started: mpsc::Sender<()>,
    /// Lends a thread for each conntrack flush, and for each question to nftables.
    pub runtime: Handle,
}

pub struct EventLoop {
    state: NodeState,
    outlets: Outlets,
    calls: BTreeMap<CallId, Call>,
    last_call: CallId,
}

impl EventLoop {
    pub fn new(state: NodeState, outlets: Outlets) -> Self {
        Self { state, outlets, calls: BTreeMap::new(), last_call: CallId(0) }
    }

    pub fn run(mut self, inbox: &mpsc::Receiver<LoopInput>) -> Result<()> {
        loop {
            // One input and one timer in turn, so that a burst of either does not hold up the other.
            match receive_until(inbox, self.state.next_timer())? {
                Some(LoopInput::Call(request, passed, reply)) => self.accept(request, passed, reply),
                Some(LoopInput::Opened(call, namespace)) => {
                    self.calls.entry(call).and_modify(|call| call.namespace = Some(namespace));
                }
                Some(LoopInput::Kernel(changes)) => {
                    changes.iter().for_each(|it| self.handle(Event::Kernel(it.clone())))
                }
                Some(LoopInput::Event(event)) => self.handle(event),
                None => {}
            }
            if self.state.next_timer().is_some_and(|due| due <= Instant::now()) {
                self.handle(Event::Timer);
            }
        }
    }

    fn accept(&mut self, request: Request, passed: Option<OwnedFd>, reply: oneshot::Sender<Answer>) {
        let span = match &request {
            Request::Add(add) => {
                let pod = add.sandbox.pod.as_ref().map(field::display);
                tracing::debug_span!("ADD", attachment = %add.key, pod)
            }
            _ => Span::none(),
        };
        self.last_call.0 += 1;
        self.calls
            .insert(self.last_call, Call { reply, passed: passed.map(Arc::new), namespace: None, span, urgency: None });
        self.handle(Event::Call(self.last_call, request));
    }

    fn handle(&mut self, event: Event) {
        self.state.handle(event, Instant::now()).into_iter().for_each(|effect| self.perform(effect));
    }

    pub fn perform(&mut self, effect: Effect) {
        let Outlets { channels, store, api, started, .. } = &self.outlets;
        match effect {
            Effect::Answer(call, answer) => self.answer(call, answer),
            Effect::Waiting(call, wait) => self.note_wait(call, wait),
            Effect::Veth(job) => self.submit(job),
            Effect::Save(batch) => _ = store.send(batch),
            Effect::Flush { ranges, in_use } => self.flush(ranges, in_use),
            Effect::AskContacted(address) => self.ask_contacted(address),
            Effect::Api(command) => {
                if let Some(api) = api {
                    _ = api.send(command);
                }
            }
            Effect::Routing(command) => _ = channels.routing.send(RoutingInput::Command(command)),
            Effect::FastPath(command) => _ = channels.fast_path.send(command),
            Effect::NetworkPolicy(event) => self.outlets.network_policy.send(network_policy::Input::Pod(event)),
            Effect::EgressRules { ticket, rules, revokes_leases } => {
                channels.rules.send(rules::Command::Egress { ticket, rules, revokes_leases });
            }
            Effect::History(change) => {
                if let Some(history) = &self.outlets.history {
                    history.record(change);
                }
            }
            Effect::Status(update) => channels.status.apply(update),
            Effect::Started => _ = started.send(()),
        }
    }

    fn answer(&mut self, call: CallId, answer: Answer) {
        let Some(Call { reply, span, .. }) = self.calls.remove(&call) else { return };
        if !span.is_none() {
            tracing::debug!(parent: &span, error = answer.as_ref().err().map(field::display), "answered");
        }
        _ = reply.send(answer);
    }

    fn note_wait(&mut self, call: CallId, wait: Wait) {
        if let Some(Call { span, urgency, .. }) = self.calls.get_mut(&call) {
            tracing::debug!(parent: &*span, waits_for = %wait, "waiting");
            *urgency = matches!(wait, Wait::Kernel | Wait::Disk).then(|| self.outlets.veths.priority.claim());
        }
    }

    fn submit(&mut self, job: VethJob) {
        let call = match &job {
            VethJob::Probe { call, .. } | VethJob::Build { call, .. } => self.calls.get_mut(call),
            _ => None,
        };
        let files = call.map(|call| CallFiles { passed: call.passed.clone(), namespace: call.namespace.take() });
        self.outlets.veths.submit(job, files.unwrap_or_default());
    }

    fn ask_contacted(&self, address: IpAddr) {
        let channels = self.outlets.channels.clone();
        self.outlets.runtime.spawn_blocking(move || {
            if sets::has_contacted(address).unwrap_or(true) {
                channels.tell_state(Event::Contacted(address));
            }
        });
    }

    fn flush(&self, ranges: Vec<IpNet>, in_use: HashSet<IpAddr>) {
        let channels = self.outlets.channels.clone();
        self.outlets.runtime.spawn_blocking(move || {
            if let Err(error) = conntrack::delete_addresses(&ranges, |address| in_use.contains(&address)) {
                let message = format!("cannot delete freed addresses' conntrack entries: {error}");
                channels.status.warn(None, Reason::FlushFailed, &message);
            }
            channels.leases.revoke_within(&ranges);
            channels.tell_state(Event::Flushed);
        });
    }
}
