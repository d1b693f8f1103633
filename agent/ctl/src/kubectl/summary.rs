//! The cluster on one screen: its nodes, their addresses, and the claims.

use std::io::Write;

use anyhow::Result;
use berth_api::{
    crd::{IPClaim, IPPool},
    lenient::Lenient,
};
use berth_proto::{
    condition::{ALLOCATED, Conditions, FAST_PATH, PEERS_REACHABLE, POLICY_VALID, PROGRAMMED},
    findings::Severity,
    net::Family,
    status::Status,
};
use serde::Serialize;

use super::{
    egress::{self, PolicyRow},
    objects::Agent,
    tool::{Kubectl, for_each},
};
use crate::{
    table::{Cell, Tone, table},
    terminal::Output,
};

const ROWS: usize = 15;

#[derive(Default, Serialize)]
struct Summary {
    nodes: Vec<NodeRow>,
    ipv4: Use,
    ipv6: Use,
    pools: Vec<PoolRow>,
    #[serde(rename = "egressPolicies")]
    egress: Vec<PolicyRow>,
    claims: Claims,
}

#[derive(Default, Serialize)]
struct NodeRow {
    name: String,
    /// Why its agent gave no status.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    version: String,
    conditions: Conditions,
    /// The notices over which traffic is lost, and its first faulty pod.
    faults: Vec<String>,
    pods: usize,
    ipv4: Use,
    ipv6: Use,
}

/// Strings in JSON, as at `/status`.
#[derive(Clone, Copy, Default)]
struct Use {
    used: u128,
    capacity: u128,
}

#[derive(Serialize)]
struct PoolRow {
    name: String,
    cidr: String,
    used: String,
    capacity: String,
    conditions: Conditions,
}

#[derive(Default, Serialize)]
struct Claims {
    total: usize,
    bound: usize,
    held: usize,
    /// Each with the reason.
    unbound: Vec<String>,
}

impl Serialize for Use {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([("used", self.used.to_string()), ("capacity", self.capacity.to_string())])
    }
}

impl Use {
    fn sum(parts: impl Iterator<Item = Self>) -> Self {
        parts.fold(Self::default(), |sum, it| Self {
            used: sum.used.saturating_add(it.used),
            capacity: sum.capacity.saturating_add(it.capacity),
        })
    }

    fn text(self) -> String {
        match self.capacity {
            0 => "-".into(),
            capacity @ ..0x1_0000_0000 => format!("{}/{capacity}", self.used),
            capacity => format!("{}/{:.1e}", self.used, capacity as f64),
        }
    }
}

impl NodeRow {
    fn ask(kubectl: &Kubectl, agent: &Agent) -> Self {
        let name = agent.node.clone();
        let status = kubectl.ask(agent, &["status", "--output=json"]).and_then(|it| Ok(serde_json::from_slice(&it)?));
        let Status { version, conditions, blocks, attachments, mut faults, .. } = match status {
            Ok(status) => status,
            Err(error) => return Self { name, error: Some(format!("{error:#}")), ..Self::default() },
        };
        let [ipv4, ipv6] = Family::BOTH.map(|family| {
            let blocks = blocks.iter().filter(|block| family.has(block.cidr.addr()));
            Use::sum(
                blocks.map(|it| Use { used: it.used.parse().unwrap_or(0), capacity: it.capacity.parse().unwrap_or(0) }),
            )
        });
        faults.extend(attachments.iter().filter_map(|it| Some(format!("{}: {}", it.pod, it.fault()?.message))).take(1));
        Self { name, error: None, version, conditions, faults, pods: attachments.len(), ipv4, ipv6 }
    }

    fn trouble(&self) -> Option<String> {
        let failing = self.conditions.0.iter().find(|it| it.severity() == Some(Severity::Fault));
        self.error
            .clone()
            .or(failing.map(|it| format!("{}: {}", it.reason, it.message)))
            .or(self.faults.first().cloned())
    }
}

fn brief(conditions: &Conditions, kind: &str) -> Cell {
    match conditions.get(kind) {
        Some(it) if it.holds() => Tone::Good.cell("True"),
        Some(it) => if it.severity() == Some(Severity::Fault) { Tone::Bad } else { Tone::Warning }.cell(&it.reason),
        None => Tone::Faint.cell("-"),
    }
}

pub fn run(kubectl: &Kubectl, output: Output, all: bool) -> Result<()> {
    let agents = kubectl.agents(&kubectl.nodes()?)?;
    let mut nodes = for_each(&agents, |agent| NodeRow::ask(kubectl, agent));
    nodes.sort_by_key(|node| node.trouble().is_none());
    let scope = kubectl.namespace.as_ref().map_or("--all-namespaces".into(), |it| format!("--namespace={it}"));
    let claims: Vec<Lenient<IPClaim>> = kubectl.list(&["ipclaims.berth.dev", &scope])?;
    let unbound =
        claims.iter().filter(|claim| claim.address().is_none()).map(|Lenient(IPClaim { metadata, status, .. })| {
            let why = status
                .as_ref()
                .and_then(|it| it.conditions.get(ALLOCATED))
                .map(|it| format!("{}: {}", it.reason, it.message));
            let [namespace, name] = [&metadata.namespace, &metadata.name].map(|it| it.as_deref().unwrap_or_default());
            format!("{namespace}/{name}: {}", why.as_deref().unwrap_or("the controller has not seen it"))
        });
    let unbound: Vec<_> = unbound.collect();
    let held = claims.iter().filter(|claim| claim.holder().is_some()).count();
    let pools = kubectl.list(&["ippools.berth.dev"])?.into_iter().map(|Lenient(IPPool { metadata, spec, status })| {
        let status = status.unwrap_or_default();
        let (name, cidr) = (metadata.name.unwrap_or_default(), spec.cidr.to_string());
        PoolRow { name, cidr, used: status.used, capacity: status.capacity, conditions: status.conditions }
    });
    let summary = Summary {
        ipv4: Use::sum(nodes.iter().map(|node| node.ipv4)),
        ipv6: Use::sum(nodes.iter().map(|node| node.ipv6)),
        pools: pools.collect(),
        // Someone who could run this before there were EgressPolicies may lack the right to them.
        egress: egress::gather(kubectl).inspect_err(|error| eprintln!("warning: {error:#}")).unwrap_or_default(),
        claims: Claims { total: claims.len(), bound: claims.len() - unbound.len(), held, unbound },
        nodes,
    };
    let text = match output {
        Output::Json => serde_json::to_string_pretty(&summary)? + "\n",
        Output::Table => summary.render(if all { usize::MAX } else { ROWS }),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

impl Summary {
    fn render(&self, rows: usize) -> String {
        let Self { nodes, ipv4, ipv6, pools, egress, claims: Claims { total, bound, held, unbound } } = self;
        let troubles: Vec<_> = nodes.iter().filter_map(|node| Some([node.name.clone(), node.trouble()?])).collect();
        let pods: usize = nodes.iter().map(|node| node.pods).sum();
        let head = format!(
            "nodes: {}, {} healthy   pods: {pods}   IPv4: {}   IPv6: {}   claims: {total}, {bound} bound, {held} held",
            nodes.len(),
            nodes.len() - troubles.len(),
            ipv4.text(),
            ipv6.text()
        );
        let node_rows = nodes.iter().take(rows).map(|it| {
            let [a, b, c, d, e] = [ALLOCATED, PROGRAMMED, POLICY_VALID, FAST_PATH, PEERS_REACHABLE]
                .map(|kind| brief(&it.conditions, kind));
            [
                (&it.name).into(),
                a,
                b,
                c,
                d,
                e,
                it.pods.to_string().into(),
                it.ipv4.text().into(),
                it.ipv6.text().into(),
                (&it.version).into(),
            ]
        });
        let pool_rows = pools.iter().take(rows).map(|it| {
            [
                (&it.name).into(),
                (&it.cidr).into(),
                brief(&it.conditions, "Ready"),
                format!("{}/{}", it.used, it.capacity).into(),
            ]
        });
        let egress_rows = egress
            .iter()
            .take(rows)
            .map(|it| [(&it.name).into(), brief(&it.conditions, PROGRAMMED), it.gateways().into()]);
        let is_cut = [nodes.len(), pools.len(), egress.len(), unbound.len()].iter().any(|count| *count > rows);
        let sections = [
            Some(format!(
                "{}\n",
                if troubles.is_empty() && egress.iter().all(|it| it.finding().is_none()) {
                    Tone::Good
                } else {
                    Tone::Bad
                }
                .paint(&head)
            )),
            table(
                ["NODE", "ALLOCATED", "PROGRAMMED", "POLICY", "FAST PATH", "PEERS", "PODS", "IPV4", "IPV6", "VERSION"],
                node_rows,
            ),
            table(["NODE", "TROUBLE"], troubles.into_iter().take(rows)),
            table(["POOL", "CIDR", "READY", "USED"], pool_rows),
            table(["EGRESS POLICY", "PROGRAMMED", "ADDRESSES"], egress_rows),
            table(["UNBOUND CLAIM"], unbound.iter().take(rows).map(|claim| [claim])),
            is_cut.then(|| "`kubectl berth status --all` shows every row.\n".into()),
        ];
        sections.into_iter().flatten().collect::<Vec<_>>().join("\n")
    }
}
