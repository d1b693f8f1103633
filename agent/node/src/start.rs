//! Starts the agent's threads, and gives the way in to them.

use std::{
    cell::LazyCell,
    os::fd::OwnedFd,
    sync::{Arc, mpsc},
    time::Instant,
};

use anyhow::{Context, Result};
use berth_dataplane::{
    fastpath::Hook,
    host_firewall,
    netlink::{Netlink, monitor::Monitor, veth::Veth},
    nft::{self, EgressPart, PolicyPart, Scope, TunnelRules},
    probe, process,
    wrong_source::Restarter,
};
use berth_ipam::Ledger;
use berth_proto::{
    condition::{EGRESS_POLICY, NETWORK_POLICY, State},
    notice::{Notice, Topic},
    reason::Reason,
    wire::{Code, Request},
};
use tokio::{
    runtime::Handle,
    sync::{mpsc::UnboundedSender, oneshot},
};

use crate::{
    attachments::{
        isolation::PolicyAtBoot,
        messages::Answer,
        recovery,
        veths::{self, Veths},
    },
    blocks::BlocksAtBoot,
    channels::{Channels, LoopInput, RoutingInput},
    cluster::{command::ApiCommand, event::ClusterEvent},
    egress::{EgressAtBoot, messages::EgressEvent},
    event_loop::{EventLoop, Outlets},
    fast_path::{FastPath, leases::Leases},
    health::StatusRegistry,
    history,
    network_policy::{self, Mode, PolicyApi},
    routing::{
        io::{RoutingLoop, node_in_kernel},
        messages::{PeerTraits, RoutingCommand},
    },
    rules::{self, PolicyUpdate},
    settings::PodSettings,
    state::{Boot, Effect, Event, NodeState},
    store::{Store, writer::StoreWriter},
    thread::spawn,
};

/// The way in to the running agent.
#[derive(Clone)]
pub struct NodeHandle {
    pub status: StatusRegistry,
    /// None if the agent only masquerades.
    channels: Option<Channels>,
    rules: rules::Handle,
    /// None unless the agent enforces or audits network policy.
    pub(crate) policy_api: Option<PolicyApi>,
    /// Whether it enforces EgressPolicies.
    pub(crate) has_egress: bool,
    /// None if the agent only masquerades.
    pub(crate) history: Option<history::Handle>,
}

impl NodeHandle {
    /// Returns once the store and the kernel agree. It blocks, so it must not run on a thread that an async runtime
    /// shares. Without `pods` the agent only masquerades, and without `api` it has no cluster.
    pub fn start(
        status: StatusRegistry,
        masquerade: rules::Config,
        pods: Option<PodSettings>,
        api: Option<UnboundedSender<ApiCommand>>,
        runtime: Handle,
    ) -> Result<Self> {
        let (rules, rules_inbox) = rules::channel();
        let Some(settings) = pods else {
            let scope = Scope::Everything { ipv6: masquerade.options.ipv6 };
            rules::start(status.clone(), Leases::default(), masquerade, scope, None, rules_inbox, |_| {})?;
            return Ok(Self { status, channels: None, rules, policy_api: None, has_egress: false, history: None });
        };
        let (event_loop, loop_inbox) = mpsc::channel();
        let (routing, routing_inbox) = mpsc::channel();
        let (to_fast_path, fast_path_inbox) = mpsc::channel();
        // Subscribed before anything is read, so that no change falls between the two.
        let monitor = Monitor::open(settings.route_protocol)
            .context("cannot follow the kernel's changes; berth needs to run as root")?;
        let mut host = settings.open_netlink()?;
        let (mut store, ledger) = open_store(&settings, &status)?;
        let fast_path = FastPath::load(&settings, status.clone(), rules.clone())?;
        let leases = fast_path.leases();
        let channels = Channels {
            event_loop,
            routing,
            fast_path: to_fast_path,
            rules: rules.clone(),
            leases,
            status: status.clone(),
        };
        let (stored_policy, boot) = (store.read_policy(), recover(&settings, ledger, &store, &mut host, &status)?);

        let coverage = boot.policy.as_ref().and_then(|policy| policy.coverage.clone());
        let has_egress = boot.egress.is_some();
        let found = boot.ledger.attachments().cloned().collect();
        let history =
            settings.history.map(|it| history::start(&settings.state_dir, it, found, status.clone())).transpose()?;
        let (to_policy, policy_inbox) = network_policy::channel();

        let (state, effects) = NodeState::start(boot, Instant::now());
        let ((to_store, batches), (started, has_started)) = (mpsc::channel(), mpsc::channel());
        let uses_clsact = fast_path.hook() == Some(Hook::Clsact);
        let veths = Veths::start(&channels, &settings, uses_clsact)?;
        let mut event_loop = EventLoop::new(
            state,
            Outlets {
                channels: channels.clone(),
                veths,
                store: to_store,
                api,
                network_policy: to_policy.clone(),
                history: history.clone(),
                started,
                runtime: runtime.clone(),
            },
        );
        let (probes, sender) = match follow_probes(&settings, channels.clone())? {
            Ok(sender) => (Ok(()), Some(sender)),
            Err(state) => (Err(state), None),
        };
        let has_probes = probes.is_ok();
        _ = channels
            .routing
            .send(RoutingInput::Command(RoutingCommand::Start { fallback: store.read_fallback(), probes }));
        if !has_egress {
            do_without_egress(&settings, &channels);
        } else if has_probes {
            restart_wrong_sources()?;
        }
        if let Some(standalone) = settings.standalone {
            _ = channels.routing.send(RoutingInput::Command(RoutingCommand::Peers(standalone.peers.into())));
        }
        effects.into_iter().for_each(|effect: Effect| event_loop.perform(effect));
        let report = tell(&channels, Event::Store);
        // A reboot shows by the lack of berth's routes, so it must be in the store before those are made.
        store.save(batches.try_iter(), &report);
        spawn("store", move || store.run(&batches, report))?;
        spawn("event-loop", move || event_loop.run(&loop_inbox))?;
        let routing = RoutingLoop::new(settings.routing, host, channels.clone(), runtime, sender);
        spawn("routing", move || routing.run(&routing_inbox))?;
        follow_kernel(monitor, channels.clone())?;

        // These two replace what the last agent left, so they must first have been told of every device and block.
        has_started.recv()?;
        let routing = settings.routing;
        let tunnel = routing.tunnel_mode.map(|_| TunnelRules { port: routing.tunnel_port, mark: routing.mark });
        let scope = Scope::Pods { offload: fast_path.mark(), tunnel, probes: has_probes };
        let policy_api = match settings.network_policy.filter(|it| it.mode != Mode::Off) {
            Some(settings) => {
                let has_lost_rules = host_firewall::own_families()?.is_none();
                let start = network_policy::Start { settings, has_probes, coverage, has_lost_rules };
                Some(network_policy::start(start, policy_inbox, channels.clone())?)
            }
            None => {
                drop(policy_inbox);
                rules.send(rules::Command::NetworkPolicy(0, PolicyUpdate::Off));
                let off = State::no(Reason::Disabled, "--network-policy off leaves network policy to another engine");
                settings.network_policy.inspect(|_| status.set_condition(NETWORK_POLICY, &off));
                None
            }
        };
        let on_event = hear_rules(channels.clone(), to_policy);
        rules::start(status.clone(), fast_path.leases(), masquerade, scope, stored_policy, rules_inbox, on_event)?;
        spawn("fast-path", move || fast_path.run(&fast_path_inbox))?;
        process::release_memory();
        Ok(Self { status, channels: Some(channels), rules, policy_api, has_egress, history })
    }

    pub fn see(&self, event: ClusterEvent) {
        if let Some(channels) = &self.channels {
            channels.tell_state(Event::Cluster(event));
        }
    }

    pub(crate) fn see_egress(&self, event: EgressEvent) {
        self.channels.iter().for_each(|channels| channels.tell_state(Event::Egress(event.clone())));
    }

    pub(crate) fn see_traits(&self, name: String, traits: Option<PeerTraits>) {
        if let Some(channels) = &self.channels {
            _ = channels.routing.send(RoutingInput::Command(RoutingCommand::Traits(name, traits)));
        }
    }

    /// The ConfigMap's files, or none if there is no ConfigMap.
    pub fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String) {
        self.rules.send(rules::Command::Config { files, version });
    }

    /// Passes on a call of the plugin.
    pub(crate) async fn ask(&self, request: Request, namespace: Option<OwnedFd>) -> Answer {
        let no_pods = || Code::UNAVAILABLE.because("this agent only masquerades, and serves no pods");
        let (reply, answer) = oneshot::channel();
        _ = self.channels.as_ref().ok_or_else(no_pods)?.event_loop.send(LoopInput::Call(request, namespace, reply));
        answer.await.map_err(|_| no_pods())?
    }
}

fn tell<T>(channels: &Channels, wrap: fn(T) -> Event) -> impl Fn(T) + Send + use<T> {
    let channels = channels.clone();
    move |outcome| channels.tell_state(wrap(outcome))
}

fn hear_rules(channels: Channels, policy: network_policy::Handle) -> impl Fn(rules::Event) + Send {
    move |event| match event {
        rules::Event::InForce(is_in_force) => channels.tell_state(Event::RulesInForce(is_in_force)),
        rules::Event::BarrierPassed(ticket) => channels.tell_state(Event::BarrierPassed(ticket)),
        rules::Event::PolicyAccepted(accepted) => channels.tell_state(Event::PolicyAccepted(accepted)),
        rules::Event::Judged(state) => policy.send(network_policy::Input::Rules(state)),
        rules::Event::EgressWritten(ticket) => channels.tell_state(Event::EgressWritten(ticket)),
        rules::Event::PolicyWritten(ticket) => policy.send(network_policy::Input::Written(ticket)),
    }
}

fn open_store(settings: &PodSettings, status: &StatusRegistry) -> Result<(StoreWriter, Ledger)> {
    let opened = Store::open(&settings.state_dir)?;
    if let Some(what) = opened.set_aside {
        status.warn(None, Reason::StoreDamaged, &what);
        let notice = Notice::new(format!("{what}; live attachments were recovered from the kernel"));
        status.set_notices(Topic::Store, vec![notice]);
    }
    Ok((StoreWriter::new(opened.store), Ledger::restore(&opened.records)))
}

/// Finds what the last agent left in the kernel, and takes it over. None of that counts as a repair.
fn recover(
    settings: &PodSettings,
    mut ledger: Ledger,
    store: &StoreWriter,
    host: &mut Netlink,
    status: &StatusRegistry,
) -> Result<Boot> {
    let mut lost: Vec<_> = ledger.attachments().cloned().collect();
    let recovery = recovery::recover(&mut ledger, veths::list(host).context("cannot read the node's links")?);
    recovery.updates.into_iter().for_each(|update| status.apply(update));
    recovery
        .strays
        .iter()
        .try_for_each(|name| host.delete_link(name).with_context(|| format!("cannot delete {name}")))?;
    for (item, outcome) in host.adopt().context("cannot take over the previous agent's routes")? {
        match outcome {
            Ok(()) => tracing::debug!("adopted {item}"),
            Err(error) => tracing::warn!("cannot give {item} the current route protocol number: {error}"),
        }
    }
    for attachment in ledger.attachments() {
        // What fails here shows as drift in a moment.
        if let Ok(Some(mut veth)) = Veth::open(host, attachment) {
            _ = veth.upgrade();
        }
    }
    let blocks = match &settings.standalone {
        Some(standalone) => BlocksAtBoot::Standalone(standalone.node.clone()),
        None => node_in_kernel(host).map(|(node, pooled)| BlocksAtBoot::InKernel { node, pooled })?,
    };
    lost.retain(|old| old.addresses.iter().all(|address| ledger.holder(*address).is_none()));
    let policy = settings.network_policy.filter(|it| it.mode != Mode::Off);
    // An agent that serves pods keeps some policy rules for as long as the cluster has any policy.
    let has_served = matches!(&blocks, BlocksAtBoot::InKernel { node, pooled } if node.blocks.len() + pooled.len() > 0);
    let table = LazyCell::new(|| nft::read().ok().flatten());
    let was_open = || has_served && table.as_ref().is_some_and(|it| PolicyPart::within(it).is_empty());
    let policy = policy.map(|_| PolicyAtBoot { coverage: store.read_coverage(was_open).map(Arc::new), lost });
    let has_rules = || table.as_ref().map(|it| !EgressPart::within(it).is_empty());
    let egress = (settings.has_egress_policy && !settings.routing.prepares_rollback).then(|| {
        let coverage = store.read_egress_coverage(|| has_served && has_rules() == Some(false)).map(Arc::new);
        let has_policies = coverage.as_ref().is_some_and(|it| **it != Default::default());
        EgressAtBoot { coverage, has_rules: has_policies && has_rules() == Some(true) }
    });
    Ok(Boot { ledger, notes: store.read_notes(), blocks, growth: settings.growth, policy, egress })
}

fn follow_kernel(mut monitor: Monitor, channels: Channels) -> Result<()> {
    spawn("netlink", move || {
        loop {
            let changes = Arc::new(monitor.wait()?);
            _ = channels.event_loop.send(LoopInput::Kernel(changes.clone()));
            _ = channels.routing.send(RoutingInput::Kernel(changes));
        }
    })
}

/// Removes what an earlier agent made for EgressPolicies.
fn do_without_egress(settings: &PodSettings, channels: &Channels) {
    channels.rules.send(rules::Command::Egress { ticket: 0, rules: None, revokes_leases: false });
    _ = channels.routing.send(RoutingInput::Command(RoutingCommand::Egress([].into())));
    if settings.has_egress_policy {
        channels
            .status
            .set_condition(EGRESS_POLICY, &State::no(Reason::Disabled, "--prepare-rollback turns EgressPolicies off"));
    }
}

fn restart_wrong_sources() -> Result<()> {
    let mut restarter = Restarter::open()?;
    spawn("wrong-source", move || {
        loop {
            restarter.restart_next()?;
        }
    })
}

/// The inner error is the condition of a node that does without probes.
fn follow_probes(settings: &PodSettings, channels: Channels) -> Result<Result<probe::Sender, State>> {
    if settings.routing.prepares_rollback {
        return Ok(Err(State::no(Reason::Disabled, "--prepare-rollback turns probes off")));
    }
    let sockets = probe::check_support().and_then(|()| Ok((probe::Sender::open()?, probe::Receiver::open()?)));
    let (sender, mut receiver) = match sockets {
        Ok(sockets) => sockets,
        Err(error) => {
            return Ok(Err(State::no(Reason::Unsupported, format!("this node cannot probe other nodes: {error:#}"))));
        }
    };
    let follow = move || {
        loop {
            receiver.wait()?.into_iter().for_each(|it| _ = channels.routing.send(RoutingInput::Sighted(it)));
        }
    };
    spawn("probes", follow).map(|()| Ok(sender))
}
