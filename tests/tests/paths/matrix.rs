//! The table of clients and targets, and the test that runs it in each setting.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use berth_tests::lab::{Connection, Family, Netns, Protocol, wait_for};

use crate::setting::{Host, Setting};
use crate::site::{Backend, Cluster, HOST_PORT, NODES, PORT, Site, listed_address, unlisted_address};

/// Long enough for a loaded machine, and short enough to list several broken paths.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Numbers are nodes' indexes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    Pod,
    /// The first node's backend, which Services then lead back to.
    BackendPod,
    ClaimedPod,
    Node(usize),
    /// A process that has bound an address which its Node does not list.
    UnlistedAddress(usize),
    Outside,
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Direct(Backend),
    Claimed,
    SecondAddress(usize),
    ClusterIp(Backend),
    /// On the node with this index.
    NodePort(usize, Backend),
    LocalNodePort(Backend),
    HostPort(usize),
}

#[derive(Clone, Copy)]
pub struct Path {
    pub client: Client,
    pub target: Target,
    pub family: Family,
    pub protocol: Protocol,
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?} to {:?} over {:?} {:?}", self.client, self.target, self.family, self.protocol)
    }
}

impl Path {
    pub fn all(setting: &Setting) -> Vec<Self> {
        let mut clients = vec![Client::Pod, Client::BackendPod, Client::ClaimedPod, Client::Outside];
        clients.extend(NODES.map(Client::Node));
        let mut targets = vec![Target::Claimed];
        targets.extend(NODES.map(Target::HostPort));
        for backend in Backend::all() {
            targets.extend([Target::Direct(backend), Target::ClusterIp(backend), Target::LocalNodePort(backend)]);
            targets.extend(NODES.map(|entry| Target::NodePort(entry, backend)));
        }
        if setting.host == Host::ExtraAddresses {
            clients.push(Client::UnlistedAddress(0));
            targets.extend(NODES.map(Target::SecondAddress));
        }
        let mut paths = Vec::new();
        for (&client, &target) in clients.iter().flat_map(|client| targets.iter().map(move |target| (client, target))) {
            for family in Family::BOTH {
                paths.extend(Protocol::BOTH.map(|protocol| Self { client, target, family, protocol }));
            }
        }
        paths
    }

    /// The client's namespace, and its address if that is certain.
    fn client<'a>(&self, site: &'a Site) -> (&'a Netns, Option<IpAddr>) {
        let pod = match self.client {
            Client::Pod => &site.client,
            Client::BackendPod => &site.members[0].backend,
            Client::ClaimedPod => &site.claimant,
            Client::Node(node) => return (&site.members[node].host, None),
            Client::UnlistedAddress(node) => {
                return (&site.members[node].host, Some(unlisted_address(node, self.family)));
            }
            Client::Outside => return (site.outside(), Some(self.family.gateway())),
        };
        (pod, Some(pod.ip(self.family)))
    }

    fn server(&self, site: &Site) -> SocketAddr {
        let (family, node) = (self.family, |index| Backend::HostNetwork(index).ip(self.family));
        match self.target {
            Target::Direct(backend) => (backend.ip(family), PORT).into(),
            Target::Claimed => (site.claimant.ip(family), PORT).into(),
            Target::SecondAddress(index) => (listed_address(index, family), PORT).into(),
            Target::ClusterIp(backend) => backend.cluster_ip(false, family),
            Target::NodePort(entry, backend) => (node(entry), backend.node_port(false)).into(),
            Target::LocalNodePort(backend) => (node(backend.node()), backend.node_port(true)).into(),
            Target::HostPort(index) => (node(index), HOST_PORT).into(),
        }
    }

    /// Whether Kubernetes promises the server the client's own address.
    fn keeps_source(&self) -> bool {
        match (self.client, self.target) {
            (Client::Node(_) | Client::UnlistedAddress(_), _) | (_, Target::NodePort(..)) => false,
            (Client::BackendPod, Target::ClusterIp(it) | Target::LocalNodePort(it)) => it != Backend::Pod(0),
            (Client::BackendPod, Target::HostPort(node)) => node != 0,
            (Client::Outside, Target::ClusterIp(_)) => false,
            _ => true,
        }
    }

    pub fn open(&self, site: &Site) -> io::Result<Connection> {
        let ((netns, own), server) = (self.client(site), self.server(site));
        let socket = self.protocol.socket(netns, server)?;
        own.iter().try_for_each(|own| socket.bind(&SocketAddr::new(*own, 0).into()))?;
        let connection = Connection::over(socket, server, TIMEOUT)?;
        match connection.source.ip() {
            seen if self.keeps_source() && Some(seen) != own => Err(io::Error::other(format!("the server saw {seen}"))),
            _ => Ok(connection),
        }
    }

    /// Enough packets to earn and use a lease, and over TCP some of full size.
    pub fn exercise(&self, connection: &Connection) -> io::Result<()> {
        connection.round_trips(4, 64)?;
        connection.round_trips(1, if self.protocol == Protocol::Tcp { 6000 } else { 1000 })
    }
}

/// Tries `attempt` on each item, and fails with a list of those that broke.
#[track_caller]
pub fn assert_all<T>(
    what: &str,
    items: impl IntoIterator<Item = (Path, T)>,
    mut attempt: impl FnMut(&Path, T) -> io::Result<()>,
) {
    let failures =
        items.into_iter().filter_map(|(path, item)| attempt(&path, item).err().map(|why| format!("{path}: {why}")));
    let failures: Vec<String> = failures.take(4).collect();
    assert!(failures.is_empty(), "{what}, these paths and perhaps more are broken: {failures:#?}");
}

#[track_caller]
pub fn assert_every_path_works(site: &Site) {
    let paths = Path::all(&site.setting).into_iter().map(|path| (path, ()));
    assert_all(&format!("in {:?}", site.setting), paths, |path, ()| path.exercise(&path.open(site)?));
}

#[test]
fn every_path_works_over_every_transport() {
    let cluster = Cluster::start();
    for setting in Setting::selected() {
        println!("{setting:?}");
        let site = Site::new(&cluster, setting);
        let first = &site.members[0].agent;
        if setting.fast_path {
            first.wait_hooked(&site.client);
        }
        if setting.host == Host::PolicyRouting {
            for member in &site.members {
                let leads = |ip| {
                    member.host.sh(&format!("{ip} rule")).lines().nth(1).is_some_and(|it| !it.contains("lookup 125"))
                };
                wait_for("berth's rules to move ahead", || leads("ip -4") && leads("ip -6"));
            }
        }
        let ((), traffic) = first.traffic_during(&site.client, || assert_every_path_works(&site));
        assert_eq!(traffic.fast() > 0, setting.fast_path, "{traffic:?}");
        for member in &site.members {
            let status = member.agent.status();
            assert_eq!(status.condition("Programmed"), ("True", "InSync"), "{status}");
            assert_eq!((&status["repairs"], &status["notices"]), (&serde_json::json!({}), &serde_json::json!([])));
        }
    }
}
