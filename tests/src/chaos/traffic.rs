//! The flows that must come through a run unharmed.

use std::net::SocketAddr;

use crate::lab::{Echo, Family, Flow, Netns, Node, Pod, Protocol};

/// TCP and UDP in both families, from one pod to the masqueraded outside and to another pod.
pub struct Flows {
    client: Netns,
    flows: Vec<(Protocol, SocketAddr, Flow)>,
    round_trips: u64,
    _servers: [Echo; 4],
}

impl Flows {
    pub fn start(node: &Node, client: &Pod, server: &Pod) -> Self {
        let [far4, far6] = Family::BOTH.map(|family| Echo::start(&node.outside, family.masqueraded()));
        let [near4, near6] = Family::BOTH.map(|family| Echo::start(server, server.ip(family)));
        let servers = [far4, far6, near6, near4];
        let start = |(server, protocol): (&Echo, Protocol)| {
            (protocol, server.address, Flow::start(client, protocol, server.address))
        };
        let flows = servers.iter().zip(Protocol::BOTH.into_iter().cycle()).map(start).collect();
        Self { client: client.netns.clone(), flows, round_trips: 0, _servers: servers }
    }

    /// Waits until every flow has made more round trips.
    pub fn advance(&self) {
        self.flows.iter().for_each(|(.., flow)| flow.advance(20));
    }

    /// Rests the UDP flows during `outage`, in which the node itself is made to drop packets. TCP must survive it.
    pub fn without_udp<T>(&mut self, outage: impl FnOnce() -> T) -> T {
        let resting: Vec<_> = self.flows.extract_if(.., |(protocol, ..)| *protocol == Protocol::Udp).collect();
        let servers: Vec<_> = resting.into_iter().map(|flow| self.end(flow)).collect();
        let result = outage();
        for server in servers {
            self.flows.push((Protocol::Udp, server, Flow::start(&self.client, Protocol::Udp, server)));
        }
        result
    }

    fn end(&mut self, (protocol, server, flow): (Protocol, SocketAddr, Flow)) -> SocketAddr {
        flow.advance(1);
        let report = flow.stop();
        assert!(report.lost == 0 && report.error.is_none(), "{protocol:?} to {server} suffered: {report:?}");
        self.round_trips += report.sent;
        server
    }

    /// Checks that nothing was lost, and returns the number of round trips.
    pub fn finish(mut self) -> u64 {
        for flow in std::mem::take(&mut self.flows) {
            self.end(flow);
        }
        self.round_trips
    }
}
