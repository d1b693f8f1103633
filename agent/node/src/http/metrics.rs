//! `/metrics`. Label values come from fixed lists in the code: none names a pod, a block or an error's text.

use std::fmt::Result;

use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use berth_proto::{
    egress::EgressDrop,
    net::Family,
    network_policy::Direction,
    status::{BlockStatus, Counts, Dropped},
    wire::Code,
};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, prometheus_text},
    metrics::{TypedMetric, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use strum::VariantArray;

use crate::health::meters::Meters;

// Known values are served from the start, as `increase` cannot see a series' first step.
const REPAIRS: [&str; 9] = ["address", "files", "link", "neighbour", "program", "resync", "route", "rules", "sysctl"];
const ERRORS: [&str; 8] = ["try_later", "full", "taken", "exists", "invalid", "io", "kernel", "other"];
const DROPS: [(Dropped, &str); 4] = [
    (Dropped::FastPathRewrite, "fast_path_rewrite"),
    (Dropped::ForgedSource, "forged_source"),
    (Dropped::Untranslatable, "untranslatable"),
    (Dropped::TunnelSender, "tunnel_sender"),
];

fn error_name(code: Code) -> &'static str {
    match code {
        Code::TRY_LATER | Code::UNAVAILABLE => "try_later",
        Code::FULL => "full",
        Code::TAKEN => "taken",
        Code::EXISTS => "exists",
        Code::ENVIRONMENT | Code::DECODING | Code::INVALID_CONFIG => "invalid",
        Code::IO => "io",
        Code::KERNEL => "kernel",
        _ => "other",
    }
}

pub fn answer(meters: Meters) -> Response {
    let mut registry = Registry::with_prefix("berth");
    registry.register_collector(Box::new(Scrape(meters)));
    let mut text = String::new();
    match prometheus_text::encode(&mut text, &registry) {
        Ok(()) => ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

#[derive(Debug)]
struct Scrape(Meters);

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> Result {
        let mut out = Writer(encoder);
        health(&mut out, &self.0)?;
        addresses(&mut out, &self.0)?;
        calls(&mut out, &self.0)?;
        policy(&mut out, &self.0)?;
        network_policy(&mut out, &self.0)?;
        egress(&mut out, &self.0)?;
        traffic(&mut out, &self.0)
    }
}

struct Writer<'a>(DescriptorEncoder<'a>);

impl Writer<'_> {
    fn family<'a, const N: usize, M: EncodeMetric + TypedMetric>(
        &mut self,
        (name, labels): (&str, [&str; N]),
        help: &str,
        series: impl IntoIterator<Item = ([&'a str; N], M)>,
    ) -> Result {
        let mut family = self.0.encode_descriptor(name, help, None, M::TYPE)?;
        series.into_iter().try_for_each(|(values, metric)| {
            metric.encode(family.encode_family(&labels.into_iter().zip(values).collect::<Vec<_>>())?)
        })
    }

    fn gauge(&mut self, name: &str, help: &str, value: Option<usize>) -> Result {
        self.family((name, []), help, value.map(|value| ([], ConstGauge::new(value))))
    }
}

fn health(out: &mut Writer, Meters { status, is_ready, .. }: &Meters) -> Result {
    out.family(("build_info", ["version"]), "The agent's version.", [([&*status.version], ConstGauge::new(1))])?;
    out.gauge("ready", "Whether /readyz passes.", Some(usize::from(*is_ready)))?;
    out.family(
        ("condition", ["condition", "reason"]),
        "Whether a condition of the node is True.",
        status.conditions.0.iter().map(|it| ([&*it.kind, &*it.reason], ConstGauge::new(i64::from(it.holds())))),
    )?;
    out.gauge("notices", "Warnings and faults that no condition of the node covers.", Some(status.notices.len()))?;
    out.gauge("faults", "Notices that are faults, because traffic is lost.", Some(status.faults.len()))?;
    let others = status.repairs.keys().map(String::as_str).filter(|kind| !REPAIRS.contains(kind));
    let count = |kind| ConstCounter::new(status.repairs.get(kind).copied().unwrap_or(0));
    out.family(
        ("repairs", ["kind"]),
        "Repairs of berth's objects that another program changed.",
        REPAIRS.into_iter().chain(others).map(|kind| ([kind], count(kind))),
    )?;
    let peers = [("direct", status.peers.direct), ("tunnelled", status.peers.tunnelled)];
    out.family(
        ("peers", ["route"]),
        "Other nodes that this node has routes to.",
        peers.map(|(it, count)| ([it], ConstGauge::new(count))),
    )
}

fn addresses(out: &mut Writer, meters: &Meters) -> Result {
    fn number(text: &str) -> f64 {
        text.parse().unwrap_or(0.0)
    }
    let blocks = |family: Family| meters.status.blocks.iter().filter(move |block| family.has(block.cidr.addr()));
    let mut by_family = |name, help, amount: fn(&BlockStatus) -> f64| {
        let families = Family::BOTH.into_iter().filter(|family| blocks(*family).next().is_some());
        let sum = |family| ConstGauge::new(blocks(family).map(amount).sum::<f64>());
        out.family((name, ["family"]), help, families.map(|family| ([family.pick("IPv4", "IPv6")], sum(family))))
    };
    by_family("blocks", "The node's address blocks.", |_| 1.0)?;
    by_family("addresses_used", "Addresses in use in the node's blocks.", |block| number(&block.used))?;
    by_family("addresses_free", "Addresses that ADD can still give out.", |block| {
        if block.draining { 0.0 } else { (number(&block.capacity) - number(&block.used)).max(0.0) }
    })?;
    out.gauge("blocks_on_demand", "Whether the node gets more blocks as it fills.", Some(meters.status.grows.into()))?;
    let advertised = meters.status.advertised.and_then(|count| count.try_into().ok());
    out.gauge("advertised_pods", "The Node's capacity of berth.dev/ip.", advertised)?;
    out.gauge("attachments", "Pod interfaces.", Some(meters.attachments))?;
    out.gauge("attachments_faulty", "Pod interfaces that are not Allocated or not Programmed.", Some(meters.faulty))?;
    out.gauge("attachments_hooked", "Pod interfaces that have the fast path's programs.", Some(meters.hooked))
}

fn egress(out: &mut Writer, Meters { status, egress_dropped, .. }: &Meters) -> Result {
    let served = status.egress_addresses.iter().filter(|it| it.is_served_here).count();
    out.gauge("egress_addresses_served", "Egress addresses whose gateway is this node.", Some(served))?;
    let count =
        |cause: &EgressDrop| ([cause.into()], ConstCounter::new(egress_dropped.get(cause).copied().unwrap_or(0)));
    let help = "Packets that were dropped because they could not have the source that an EgressPolicy gives them.";
    out.family(("egress_dropped_packets", ["reason"]), help, EgressDrop::VARIANTS.iter().map(count))
}

fn calls(out: &mut Writer, Meters { tally, .. }: &Meters) -> Result {
    let verbs = [("ADD", &tally.adds), ("DEL", &tally.dels)];
    out.family(
        ("cni_duration_seconds", ["verb"]),
        "How long the agent took to answer the plugin.",
        verbs.map(|(verb, calls)| ([verb], calls.seconds.clone())),
    )?;
    let errors = verbs.into_iter().flat_map(|(verb, calls)| {
        ERRORS.map(|name| {
            let counts = calls.errors.iter().filter(|(code, _)| error_name(Code(**code)) == name);
            ([verb, name], ConstCounter::new(counts.map(|(_, count)| count).sum::<u64>()))
        })
    });
    out.family(("cni_errors", ["verb", "reason"]), "Calls that the agent answered with an error.", errors)
}

fn policy(out: &mut Writer, Meters { status, tally, .. }: &Meters) -> Result {
    let loads = [("accepted", tally.configs_accepted), ("refused", tally.configs_refused)];
    out.family(
        ("policy_loads", ["result"]),
        "Masquerade configs that the agent accepted or refused.",
        loads.map(|(result, count)| ([result], ConstCounter::new(count))),
    )?;
    out.gauge("policy_ranges", "Ranges in the masquerade config in force.", Some(status.policy.ranges))?;
    out.family(("rule_writes", []), "nftables transactions.", [([], ConstCounter::new(status.policy.writes))])
}

fn network_policy(out: &mut Writer, Meters { status, denied, .. }: &Meters) -> Result {
    let Some(policy) = &status.network_policy else { return Ok(()) };
    out.gauge("network_policies", "NetworkPolicies and ClusterNetworkPolicies.", Some(policy.policies))?;
    let action = if policy.audit { "audited" } else { "dropped" };
    out.family(
        ("network_policy_denied_packets", ["direction", "action"]),
        "Packets that network policy denied.",
        Direction::BOTH.map(|it| ([it.into(), action], ConstCounter::new(denied[it as usize]))),
    )
}

fn traffic(out: &mut Writer, Meters { traffic, dropped, nat_failures, .. }: &Meters) -> Result {
    let mut by_path = |name, help, pick: fn(Counts) -> [u64; 2]| {
        let series = [("sent", traffic.sent), ("received", traffic.received)].into_iter().flat_map(|(way, counts)| {
            ["fast", "stack"].into_iter().zip(pick(counts)).map(move |(path, it)| ([way, path], ConstCounter::new(it)))
        });
        out.family((name, ["direction", "path"]), help, series)
    };
    by_path("pod_packets", "Packets of pods that have the fast path's programs, by the path taken.", |it| {
        [it.fast_packets, it.stack_packets]
    })?;
    by_path("pod_bytes", "Bytes of pods that have the fast path's programs, by the path taken.", |it| {
        [it.fast_bytes, it.stack_bytes]
    })?;
    out.family(
        ("nat_failures", []),
        "First packets of connections, dropped because NAT had no free port.",
        [([], ConstCounter::new(*nat_failures))],
    )?;
    out.family(
        ("dropped_packets", ["reason"]),
        "Packets that berth dropped.",
        DROPS.map(|(cause, name)| ([name], ConstCounter::new(dropped.get(&cause).copied().unwrap_or(0)))),
    )
}
