//! Answers `berth explain`: gathers the agent's and the kernel's facts, and has them judged.

mod egress;
mod names;

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_dataplane::{
    conntrack,
    fastpath::Maps,
    host_firewall::{self, Chains, Packet},
    inspect::{self, Routes, sets},
    nft::{self, EgressPart, PolicyPart},
    process,
};
use berth_policy::{
    explain::{
        self,
        facts::{Facts, Gateway, LocalPod, Service, Way},
    },
    masquerade::Policy,
    network::{Flow, Protocol},
};
use berth_proto::{
    condition::{EGRESS_POLICY, FAST_PATH, NETWORK_POLICY, POLICY_VALID, PROGRAMMED},
    explain::{Explanation, Question, Step, Target},
    kernel::Set,
    net::Family,
    status::{AttachmentStatus, Status},
    wire::{Code, Failure},
};
use tokio::{sync::Semaphore, time::timeout};

use crate::{health::StatusRegistry, network_policy, rules::policy_in};

const MAX_FLOWS: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(8);
/// Each answer walks the conntrack table, so they take turns.
static TURN: Semaphore = Semaphore::const_new(1);

/// What is known of the node beside the kernel's routes and rules.
#[derive(Default)]
struct Knowledge {
    pods: Vec<LocalPod>,
    policy: Option<Arc<Policy>>,
    network_policy: Option<network_policy::Handle>,
    egress: egress::Known,
    maps: Option<Arc<Maps>>,
    masquerade_only: bool,
    old_chain: String,
    fast_path_off: Option<String>,
    notes: Vec<Step>,
}

/// Changes nothing, sends no packet and resolves no name.
pub async fn answer(registry: StatusRegistry, question: Question) -> Result<Explanation, Failure> {
    let work = async {
        let turn = TURN.acquire().await.ok()?;
        let run = move || {
            let _turn = turn;
            let answer = Knowledge::of_agent(&registry).answer(&question);
            process::release_memory();
            answer
        };
        tokio::task::spawn_blocking(run).await.ok()
    };
    let busy = || Err(Code::TRY_LATER.because("the agent is busy with other explanations; ask again"));
    timeout(TIMEOUT, work).await.ok().flatten().unwrap_or_else(busy)
}

/// The answer while the agent is away. `silence` says how that shows, and `old_chain` names ip-masq-agent's.
pub fn from_kernel(question: &Question, silence: &str, old_chain: &str) -> Result<Explanation> {
    let has_table = host_firewall::own_families().context("run this as root on a node")?.is_some();
    let pods = inspect::pods()?;
    anyhow::ensure!(has_table || !pods.is_empty(), "the kernel here has neither berth's pods nor its rules");
    let table = nft::read().ok().flatten();
    let has_policies = table.as_ref().is_some_and(|table| !PolicyPart::within(table).is_empty());
    let but = match (has_policies, table.as_ref().is_some_and(|table| !EgressPart::within(table).is_empty())) {
        (true, true) => ", and leaves out network policy and egress policy, which are still in force",
        (true, false) => ", and leaves out network policy, which is still in force",
        (false, true) => ", and leaves out egress policy, which is still in force",
        (false, false) => "",
    };
    let text = format!("{silence}; this answer is from the kernel alone{but}");
    let knowledge = Knowledge {
        policy: table.as_ref().and_then(policy_in).map(|policy| {
            // The table does not keep the config's entries, which must not be made up.
            Arc::new(Policy { non_masquerade: Vec::new(), ..policy })
        }),
        masquerade_only: has_table && !sets::serves_pods()?,
        old_chain: old_chain.into(),
        notes: vec![Step { topic: "agent".into(), text, fault: true }],
        pods,
        ..Knowledge::default()
    };
    Ok(knowledge.answer(question)?)
}

/// Policy goes by a Service's backend and its port, so a flow that conntrack has counts for more than the question.
fn judged_flow(facts: &Facts, protocol: Option<&str>) -> Flow {
    let named = protocol.and_then(|name| Protocol::named(Some(name)));
    let tracked = facts.flows.iter().filter(|it| it.endpoint.ip() == facts.target).find_map(|it| {
        let protocol = Protocol::numbered(it.protocol).filter(|it| named.is_none_or(|named| named == *it))?;
        (facts.port.is_some() || facts.target != facts.destination).then_some((protocol, it.endpoint.port()))
    });
    let port = tracked.or(facts.port.map(|port| (named.unwrap_or(Protocol::Tcp), port)));
    Flow { source: facts.source, destination: facts.target, port }
}

impl Knowledge {
    fn of_agent(registry: &StatusRegistry) -> Self {
        let Status { node, conditions, attachments, policy, settings, egress_addresses, .. } = registry.status();
        let pod = |it: AttachmentStatus| LocalPod {
            name: if it.pod.is_empty() { it.key.container_id.clone() } else { it.pod },
            container_id: it.key.container_id,
            addresses: it.addresses,
            device: it.host_interface,
            hooking: it.fast_path,
        };
        let failing = |kind| conditions.get(kind).filter(|it| !it.holds());
        let mut notes: Vec<Step> =
            ([PROGRAMMED, POLICY_VALID, NETWORK_POLICY, EGRESS_POLICY].into_iter().filter_map(failing))
                .filter(|it| it.severity().is_some())
                .map(|it| format!("{} is False ({}): {}", it.kind, it.reason, it.message))
                .map(|text| Step { topic: "agent".into(), text, fault: true })
                .collect();
        if policy.source == "defaults" {
            notes.push(Step {
                topic: "policy".into(),
                text: "no config is in force, so the defaults apply".into(),
                fault: false,
            });
        }
        let maps = registry.maps();
        Self {
            pods: attachments.into_iter().map(pod).collect(),
            policy: registry.policy(),
            network_policy: registry.network_policy(),
            egress: egress::Known { node, rules: registry.egress(), addresses: egress_addresses },
            masquerade_only: settings.masquerade_only,
            old_chain: settings.masq_chain,
            fast_path_off: failing(FAST_PATH).filter(|_| maps.is_none()).map(|it| it.message.clone()),
            maps,
            notes,
        }
    }

    fn answer(self, question: &Question) -> Result<Explanation, Failure> {
        let refuse = |why| Code::INVALID_CONFIG.because(why);
        let sender = names::sender(&question.pod, &self.pods, self.masquerade_only);
        let (name, addresses) = sender.map_err(|why| Code::UNKNOWN_CONTAINER.because(why))?;
        let (destination, port) = names::destination(&question.destination, &self.pods, &addresses).map_err(refuse)?;
        let source = match explain::source_for(&name, &addresses, destination) {
            Ok(source) => source,
            Err(answer) => return Ok(*answer),
        };
        let mut facts =
            self.gather(source, destination, port).map_err(|error| Code::KERNEL.because(format!("{error:#}")))?;
        let flow = judged_flow(&facts, Target::parse(question.destination.trim()).protocol);
        facts.network_policy = self.network_policy.as_ref().and_then(|policy| policy.explain(flow));
        Ok(explain::explain(&facts, self.policy.as_deref()))
    }

    fn gather(&self, source: IpAddr, destination: IpAddr, port: Option<u16>) -> Result<Facts> {
        let family = Family::of(source);
        let pod_with = |address| self.pods.iter().find(|pod| pod.addresses.contains(&address)).cloned();
        let mut routes = Routes::open()?;
        let back = routes.way(source, None).context("cannot ask the kernel for a route")?;
        let arrival = if let Way::Out(hop) = &back { Some(hop.clone()) } else { None };

        let mut flows = conntrack::flows(source, destination, port, MAX_FLOWS).context("cannot read conntrack")?;
        if let Some((maps, hop)) = self.maps.as_ref().zip(arrival.as_ref()) {
            flows.iter_mut().for_each(|flow| flow.leased = maps.is_leased(flow, hop.index));
        }
        flows.sort_by_key(|flow| (!flow.leased, flow.closed, !flow.answered, flow.from));
        let service =
            host_firewall::service(destination)?.or(sets::is_cluster_ip(destination)?.then_some(Service::Known));
        let from = Some((source, arrival.as_ref().map(|hop| hop.index)));
        let mut target = flows.first().map_or(destination, |flow| flow.endpoint.ip());
        let mut way = routes.way(target, from)?;
        // Where a closed connection went says nothing of the next once that endpoint has gone.
        let has_gone = matches!(way, Way::Refused(_)) || service == Some(Service::LacksEndpoints);
        if has_gone && flows.first().is_some_and(|flow| flow.closed) {
            (target, way) = (destination, routes.way(destination, from)?);
        }

        let inside = |own, other| pod_with(own).map_or(Ok(None), |pod| inspect::inside(&pod.device, other));
        let mut facts = Facts {
            source,
            destination,
            port,
            target,
            sender: pod_with(source),
            receiver: pod_with(target),
            insides: [inside(source, destination)?, inside(target, source)?],
            forwarding_off: arrival.as_ref().and_then(|hop| inspect::forwarding_off(family, Some(&hop.device))),
            masquerade_only: self.masquerade_only,
            table: host_firewall::own_families()?.map(|families| families.contains(&family)),
            sets: Vec::new(),
            is_from_a_block: sets::holds(Set::Local, source)?,
            device_address: None,
            firewall: None,
            reply_firewall: None,
            network_policy: None,
            egress: None,
            rival: None,
            service,
            fast_path_off: self.fast_path_off.clone(),
            notes: self.notes.clone(),
            flows,
            back,
            way,
        };
        for set in [Set::Exempt, Set::Local, Set::Pods, Set::Nodes, Set::Claims, Set::Stable] {
            facts.sets.extend(sets::holds(set, if set == Set::Stable { source } else { target })?.then_some(set));
        }
        self.egress.judge(&mut facts)?;
        if let Way::Out(hop) = &facts.way {
            facts.sets.extend(sets::is_uplink(&hop.device)?.then_some(Set::Uplinks));
            if facts.egress.as_ref().is_none_or(|it| it.gateway == Gateway::Nowhere) {
                facts.device_address = routes.masquerade_address(hop, target)?;
            }
            let from = arrival.as_ref().map_or("", |hop| &hop.device);
            let (packet, mut chains) =
                (Packet { source, destination: target, from, to: &hop.device }, Chains::read(family)?);
            facts.rival = chains.translating(packet, &self.old_chain)?;
            if arrival.is_some() {
                facts.firewall = chains.dropping(packet)?.into_iter().next();
                facts.reply_firewall = chains.dropping(packet.reply())?.into_iter().next();
            }
        }
        Ok(facts)
    }
}
