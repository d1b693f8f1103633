//! Keeps the latest denied flows, and picks those that are worth a line in the log.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use berth_dataplane::denied::DeniedPacket;
use berth_policy::network::{Enforcer, Flow, Protocol};
use berth_proto::{net::protocol_name, network_policy::DeniedFlow};
use jiff::Timestamp;

const FLOWS_KEPT: usize = 100;
const LINES_PER_SECOND: usize = 10;
/// A flow that goes on being denied gets another line after this long.
const REPEAT: Duration = Duration::from_secs(30);

struct Entry {
    packet: DeniedPacket,
    flow: DeniedFlow,
    logged: Option<Instant>,
}

#[derive(Default)]
pub struct FlowLog {
    /// Oldest first.
    entries: VecDeque<Entry>,
    /// When the lines of the last second were written.
    lines: VecDeque<Instant>,
}

impl FlowLog {
    /// Returns the flow, if it is to be logged now.
    pub fn note(&mut self, packet: DeniedPacket, enforcer: &Enforcer, now: Instant) -> Option<DeniedFlow> {
        let earlier = self.entries.iter().position(|it| it.packet == packet).and_then(|at| self.entries.remove(at));
        let (count, logged) = earlier.map_or((0, None), |it| (it.flow.count, it.logged));
        while self.lines.pop_front_if(|line| now >= *line + Duration::from_secs(1)).is_some() {}
        let logs = logged.is_none_or(|logged| now >= logged + REPEAT) && self.lines.len() < LINES_PER_SECOND;
        self.lines.extend(logs.then_some(now));

        let flow = describe(packet, count + 1, enforcer);
        if self.entries.len() == FLOWS_KEPT {
            self.entries.pop_front();
        }
        self.entries.push_back(Entry { packet, flow: flow.clone(), logged: logs.then_some(now).or(logged) });
        logs.then_some(flow)
    }

    pub fn flows(&self) -> Vec<DeniedFlow> {
        self.entries.iter().map(|it| it.flow.clone()).collect()
    }
}

fn describe(packet: DeniedPacket, count: u64, enforcer: &Enforcer) -> DeniedFlow {
    let DeniedPacket { direction, source, destination, protocol, port } = packet;
    let (directory, named) = (enforcer.directory(), Protocol::numbered(protocol));
    let pod = |address| directory.owner(address).map(|pod| pod.name.to_string()).unwrap_or_default();
    let why = match enforcer.policies.judge(directory, Flow { source, destination, port: named.zip(port) }, direction) {
        Some(decision) if !decision.is_allowed => decision.why,
        Some(_) => "the policies or the pods have changed since the flow was denied, and it is allowed now".into(),
        None => "the agent does not know the pod's labels".into(),
    };
    let protocol = protocol_name(protocol);
    let (time, source_pod, destination_pod) = (Timestamp::now(), pod(source), pod(destination));
    DeniedFlow { time, count, direction, source, source_pod, destination, destination_pod, protocol, port, why }
}
