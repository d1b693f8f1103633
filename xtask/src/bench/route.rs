//! A client, a server, and the nodes between them.

use std::net::{IpAddr, SocketAddr};

use berth_tests::lab::{Agent, Family, Listener, Netns, Pair, Pod, Protocol};

use super::host::{Host, Network};

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Masqueraded,
    PodToPod,
    Service,
    /// The last of 5,000.
    ManyServices,
    Direct,
    Vxlan,
}

impl Path {
    pub fn name(self) -> &'static str {
        match self {
            Self::Masqueraded => "masqueraded",
            Self::PodToPod => "pod to pod",
            Self::Service => "through a Service",
            Self::ManyServices => "among 5,000 Services",
            Self::Direct => "across nodes, direct",
            Self::Vxlan => "across nodes, VXLAN",
        }
    }
}

pub struct Route {
    pub client: Pod,
    pub server: Netns,
    pub listens_on: IpAddr,
    pub called_as: IpAddr,
    pub hosts: Vec<Host>,
}

impl Route {
    pub fn through(network: Network, path: Path, family: Family) -> Self {
        let hosts = match path {
            Path::Direct | Path::Vxlan => Host::pair(network, path == Path::Vxlan).into(),
            _ => vec![Host::alone(network)],
        };
        Self::over(hosts, path, family)
    }

    pub fn over(hosts: Vec<Host>, path: Path, family: Family) -> Self {
        let (near, far) = (&hosts[0], &hosts[hosts.len() - 1]);
        let (server, listens_on) = if path == Path::Masqueraded {
            (near.node.outside.clone(), family.masqueraded())
        } else {
            let pod = far.pod(family);
            (pod.netns.clone(), pod.ip(family))
        };
        let called_as = match path {
            Path::Service => near.service(listens_on, 0),
            Path::ManyServices => near.service(listens_on, 4999),
            _ => listens_on,
        };
        Self { client: near.pod(family), server, listens_on, called_as, hosts }
    }

    /// One veth pair and no node: the least that any plugin could cost.
    pub fn bare(family: Family) -> Self {
        let (client, server) = (Pod::new(), Netns::new());
        let (near, far) = (family.address("192.0.2.2", "2001:db8::2"), family.gateway());
        let length = family.pick("24", "64");
        client.ip_batch(&format!(
            "link add eth0 up type veth peer name eth0 netns {}\naddress add {near}/{length} dev eth0",
            server.name()
        ));
        server.ip_batch(&format!("link set eth0 up\naddress add {far}/{length} dev eth0"));
        Self { client, server, listens_on: far, called_as: far, hosts: Vec::new() }
    }

    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.hosts.iter().flat_map(|host| &host.agent)
    }

    /// Also returns the share of the client's packets that eBPF carried meanwhile, in words.
    pub fn watching<T>(&self, work: impl FnOnce() -> T) -> (T, String) {
        let (outcome, traffic) = self.agents().next().expect("berth has an agent").traffic_during(&self.client, work);
        (outcome, format!("{:.1}% in eBPF", 100.0 * traffic.fast() as f64 / traffic.all() as f64))
    }

    pub fn listen(&self, protocol: Protocol) -> (Listener, SocketAddr) {
        let listener = Listener::bind(protocol, &self.server, SocketAddr::new(self.listens_on, 0));
        let address = SocketAddr::new(self.called_as, listener.address.port());
        (listener, address)
    }

    pub fn open(&self, protocol: Protocol) -> Pair {
        let (listener, address) = self.listen(protocol);
        listener.pair(&self.client, None, address)
    }
}
