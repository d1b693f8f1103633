//! Which paths are tested, and the table of them. Pure.

use std::net::{IpAddr, SocketAddr};

use berth_api::objects::Node;
use berth_proto::net::Family;
use serde::Serialize;

use super::pods::Started;
use crate::{
    echo::{Outcome, PORT},
    kubectl::objects::{Agent, Object},
    table::{Tone, table},
};

const KUBELET_PORT: u16 = 10250;

#[derive(Clone, Serialize)]
pub struct Path {
    pub from: String,
    pub to: String,
    pub address: String,
    #[serde(skip)]
    pub echoes: bool,
    /// The source address that the server must see.
    #[serde(skip)]
    source: Option<IpAddr>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// The paths that start in one pod.
#[derive(Clone)]
pub struct Origin {
    pub node: String,
    /// None if it does not run.
    pub pod: Option<Object>,
    pub paths: Vec<Path>,
}

impl Path {
    fn new(from: &str, to: String, address: impl ToString, echoes: bool) -> Self {
        let outcome = Outcome { error: Some("not tested".into()), ..Outcome::default() };
        Self { from: from.into(), to, address: address.to_string(), echoes, source: None, outcome }
    }

    pub fn record(&mut self, mut outcome: Outcome) {
        if let Some((source, seen)) = self.source.zip(outcome.seen_as).filter(|(source, seen)| source != seen) {
            outcome.error = Some(format!("arrives from {seen}, not from the pod's own {source}"));
        }
        self.outcome = outcome;
    }
}

pub fn plan(
    Started { pods, service }: &Started,
    nodes: &[Node],
    agents: Vec<Agent>,
    external: &[String],
) -> Vec<Origin> {
    let running = || pods.iter().filter_map(|pod| Some((&pod.node, pod.object.as_ref().ok()?)));
    let endpoints =
        || running().flat_map(|(node, pod)| pod.addresses().into_iter().map(move |address| (node, address)));
    let to_pod =
        |from: &str, node, address| Path::new(from, format!("pod on {node}"), SocketAddr::new(address, PORT), true);
    let mut origins = Vec::new();
    // The first node's second pod is only a destination.
    for (at, pod) in pods.iter().enumerate().filter(|(at, pod)| *at < nodes.len() || pod.object.is_err()) {
        let (from, node) = (&format!("pod on {}", pod.node), pod.node.clone());
        let object = match &pod.object {
            Ok(object) => object,
            Err(why) => {
                let mut path = Path::new(from, "-".into(), "-", false);
                path.outcome.error = Some(why.clone());
                origins.push(Origin { node, pod: None, paths: vec![path] });
                continue;
            }
        };
        let own = object.addresses();
        let source = |to: IpAddr| own.iter().copied().find(|own| Family::of(*own).has(to));
        let others = endpoints().filter(|(_, address)| !own.contains(address) && source(*address).is_some());
        let mut paths: Vec<_> =
            others.map(|(node, to)| Path { source: source(to), ..to_pod(from, node, to) }).collect();
        let service = service.iter().filter(|address| source(**address).is_some());
        paths.extend(service.map(|address| Path::new(from, "Service".into(), SocketAddr::new(*address, PORT), true)));
        let next = &nodes[(at + 1) % nodes.len()];
        let kubelet = next.peer_addresses().into_iter().find(|address| source(*address).is_some());
        paths.extend(
            kubelet
                .map(|it| Path::new(from, format!("node {}", next.name()), SocketAddr::new(it, KUBELET_PORT), false)),
        );
        paths.extend(external.iter().map(|target| Path::new(from, "outside".into(), target, false)));
        origins.push(Origin { node, pod: Some(object.clone()), paths });
    }
    // An agent's pod is on its node's own network.
    for (at, Agent { node, pod }) in agents.into_iter().enumerate().filter(|(_, agent)| agent.running().is_ok()) {
        let (from, next) = (&format!("node {node}"), nodes[(at + 1) % nodes.len()].name());
        let has_family = |address: &IpAddr| nodes[at].peer_addresses().iter().any(|own| Family::of(*own).has(*address));
        let reached = endpoints().filter(|(node, address)| *node == next && has_family(address));
        origins.push(Origin { node, pod, paths: reached.map(|(node, to)| to_pod(from, node, to)).collect() });
    }
    origins
}

/// Failures come first.
pub fn render(paths: &[Path]) -> String {
    let mut paths: Vec<&Path> = paths.iter().collect();
    paths.sort_by_key(|path| path.outcome.error.is_none());
    let rows = paths.iter().map(|Path { from, to, address, outcome, .. }| {
        let result = match &outcome.error {
            Some(error) => Tone::Bad.cell(format!("FAILED: {error}")),
            None => Tone::Good.cell(format!("ok, {:.1} ms", outcome.milliseconds)),
        };
        [from.into(), to.into(), address.into(), result]
    });
    let passed = paths.iter().filter(|path| path.outcome.error.is_none()).count();
    format!(
        "{}\n{passed} of {} paths work.\n",
        table(["FROM", "TO", "ADDRESS", "RESULT"], rows).unwrap_or_default(),
        paths.len()
    )
}
