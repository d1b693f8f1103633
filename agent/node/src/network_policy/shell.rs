//! Runs the machine on a thread, and carries out its effects.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use berth_dataplane::{denied::DeniedLog, inspect, nft::PolicyRules, process};
use berth_policy::{
    explain::facts::PolicyVerdicts,
    network::{Coverage, Flow},
};
use berth_proto::{
    network_policy::DeniedFlow,
    notice::{Notice, Topic},
};
use tokio::sync::watch;

use super::{
    machine::Machine,
    messages::{Effect, Input, Mode, Requests, Seen, Settings},
    watches::PolicyApi,
};
use crate::{
    channels::Channels,
    rules,
    state::Event,
    thread::{receive_until, spawn},
};

const IPVS_POLL: Duration = Duration::from_secs(5);
/// Inputs that share one transaction, at most.
const BATCH: usize = 1000;

enum Message {
    Input(Input),
    Explain(Flow, Sender<Option<PolicyVerdicts>>),
}

#[derive(Clone)]
pub struct Handle(Sender<Message>);

impl Handle {
    /// Never blocks. Nobody listens where the agent does not deal with network policy.
    pub fn send(&self, input: Input) {
        _ = self.0.send(Message::Input(input));
    }

    /// Blocks. None if there are no policies.
    pub fn explain(&self, flow: Flow) -> Option<PolicyVerdicts> {
        let (reply, answer) = mpsc::channel();
        self.0.send(Message::Explain(flow, reply)).ok()?;
        answer.recv().ok()?
    }
}

/// Holds the inputs that are sent before the machine starts.
pub struct Inbox(Handle, Receiver<Message>);

pub fn channel() -> (Handle, Inbox) {
    let (sender, receiver) = mpsc::channel();
    (Handle(sender.clone()), Inbox(Handle(sender), receiver))
}

pub struct Start {
    pub settings: Settings,
    pub has_probes: bool,
    pub coverage: Option<Arc<Coverage>>,
    /// Whether the kernel lacks berth's table.
    pub has_lost_rules: bool,
}

pub fn start(start: Start, Inbox(handle, inbox): Inbox, channels: Channels) -> Result<PolicyApi> {
    let Start { settings, has_probes, coverage, has_lost_rules } = start;
    let logs = settings.logs_denied && follow_denied(handle.clone(), &channels)?;
    let rules = PolicyRules { audits: settings.mode == Mode::Audit, logs, probes: has_probes };
    let (to_api, requests) = watch::channel(Requests::default());
    channels.status.set_network_policy(handle.clone());
    let mut shell =
        Shell { machine: Machine::new(rules, coverage, has_lost_rules), audits: rules.audits, channels, to_api };
    // The rules thread starts next, and its first write must already close the pods that have lost their rules.
    inbox.try_iter().for_each(|message| _ = shell.take(message));
    shell.settle();
    spawn("network-policy", move || shell.run(&inbox))?;
    Ok(PolicyApi { machine: handle, requests })
}

/// Returns whether the kernel can log.
fn follow_denied(handle: Handle, channels: &Channels) -> Result<bool> {
    let mut log = match DeniedLog::open() {
        Ok(log) => log,
        Err(error) => {
            let cause = format!("flows that network policy denies are counted, and cannot be logged: {error:#}");
            let notice = Notice::with_cure(cause, "load nfnetlink_log and nft_log, or set --flow-log off");
            channels.status.set_notices(Topic::FlowLog, vec![notice]);
            return Ok(false);
        }
    };
    let follow = move || {
        loop {
            handle.send(Input::Denied(log.wait()?));
        }
    };
    spawn("flow-log", follow).map(|()| true)
}

struct Shell {
    machine: Machine,
    audits: bool,
    channels: Channels,
    to_api: watch::Sender<Requests>,
}

impl Shell {
    fn run(mut self, inbox: &Receiver<Message>) -> Result<()> {
        let (mut next_poll, mut settled) = (Instant::now(), Instant::now());
        loop {
            let poll = self.machine.is_enforcing().then_some(next_poll);
            let first = receive_until(inbox, self.machine.next_timer(settled).into_iter().chain(poll).min())?;
            let mut has_listed = false;
            first.into_iter().chain(inbox.try_iter().take(BATCH)).for_each(|message| has_listed |= self.take(message));
            if poll.is_some_and(|due| due <= Instant::now()) {
                self.machine.handle(Input::Ipvs(inspect::has_ipvs_device()), Instant::now());
                next_poll = Instant::now() + IPVS_POLL;
            }
            settled = self.settle();
            if has_listed {
                process::release_memory();
            }
        }
    }

    /// Returns whether it was the end of a list.
    fn take(&mut self, message: Message) -> bool {
        let is_list = matches!(message, Message::Input(Input::Seen(_, _, Seen::Listed(_))));
        match message {
            Message::Input(input) => self.machine.handle(input, Instant::now()),
            Message::Explain(flow, reply) => _ = reply.send(self.machine.explain(flow)),
        }
        is_list
    }

    /// Returns the time that the machine was given.
    fn settle(&mut self) -> Instant {
        let now = Instant::now();
        for effect in self.machine.settle(now) {
            match effect {
                Effect::Rules(ticket, update) => {
                    self.channels.rules.send(rules::Command::NetworkPolicy(ticket, update))
                }
                Effect::Node(event) => self.channels.tell_state(Event::NetworkPolicy(event)),
                Effect::Api(requests) => _ = self.to_api.send_replace(requests),
                Effect::Status(update) => self.channels.status.apply(update),
                Effect::Log(flow) => log(&flow, self.audits),
            }
        }
        now
    }
}

fn log(flow: &DeniedFlow, audits: bool) {
    let DeniedFlow { count, direction, source, source_pod, destination, destination_pod, protocol, port, why, .. } =
        flow;
    let verb = if audits { "would deny" } else { "denied" };
    tracing::info!(%direction, %source, source_pod, %destination, destination_pod, protocol, port, count, "network policy {verb} a flow: {why}");
}
