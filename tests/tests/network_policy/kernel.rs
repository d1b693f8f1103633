//! The kernel's verdicts on real packets, against the pure ones.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use berth_dataplane::drops::read_denied;
use berth_dataplane::nft::{self, PolicyPart, PolicyRules, Transaction, Writer};
use berth_policy::network::testing::RandomCluster;
use berth_policy::network::{Flow, Protocol};
use berth_proto::network_policy::Direction;
use berth_tests::lab::{Family, Netns, Node, Pod, wait_for};
use socket2::{Domain, Socket, Type};

const SCTP: i32 = 132;
/// A protocol that is kept for experiments, and has no ports.
const OTHER: i32 = 253;

fn socket(netns: &Netns, address: IpAddr, port: u16, kind: Type, protocol: i32) -> Socket {
    let address = SocketAddr::new(address, port);
    let socket = netns.enter(|| Socket::new(Domain::for_address(address), kind, Some(protocol.into()))).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

/// One try at a flow. TCP and UDP must also get an answer. The others only arrive, as this kernel has no SCTP sockets.
struct Attempt {
    flow: Flow,
    client: Socket,
    server: Socket,
    has_passed: bool,
}

impl Attempt {
    fn start(flow: Flow, [from, to]: [&Netns; 2]) -> Self {
        let (kind, protocol, port) = match flow.port {
            Some((Protocol::Tcp, port)) => (Type::STREAM, 0, port),
            Some((Protocol::Udp, port)) => (Type::DGRAM, 0, port),
            Some((Protocol::Sctp, _)) => (Type::RAW, SCTP, 0),
            None => (Type::RAW, OTHER, 0),
        };
        let (server, client) =
            (socket(to, flow.destination, port, kind, protocol), socket(from, flow.source, 0, kind, protocol));
        if kind == Type::STREAM {
            server.listen(1).unwrap();
            client.set_linger(Some(std::time::Duration::ZERO)).unwrap();
        }
        _ = client.connect(&SocketAddr::new(flow.destination, port).into());
        if kind != Type::STREAM {
            let [high, low] = flow.port.map_or(0, |(_, port)| port).to_be_bytes();
            client.send(&[0x99, 0x99, high, low, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 4]).unwrap();
        }
        Self { flow, client, server, has_passed: false }
    }

    fn poll(&mut self) -> bool {
        self.has_passed |= match self.flow.port {
            Some((Protocol::Tcp, _)) => self.server.accept().is_ok(),
            Some((Protocol::Udp, _)) => {
                if let Ok((_, client)) = self.server.recv_from(&mut [std::mem::MaybeUninit::uninit(); 64]) {
                    self.server.send_to(b"answer", &client).unwrap();
                }
                (&self.client).read(&mut [0; 64]).is_ok()
            }
            _ => (&self.server).read(&mut [0; 128]).is_ok(),
        };
        self.has_passed
    }
}

#[test]
fn the_kernel_gives_the_pure_verdict_for_random_pods_labels_and_policies() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let pods: Vec<Pod> = (0..3).map(|_| node.add_pod()).collect();
    // The test writes the policy rules itself, which a running agent would undo.
    agent.kill();
    let host = |at| Family::BOTH.map(|it| it.address(&format!("10.99.0.{at}"), &format!("fd00:99::{at}"))).to_vec();
    let remote: Vec<_> = (2..6).map(host).collect();
    remote.iter().flatten().for_each(|address| node.outside.ip_batch(&format!("address add {address} dev lo")));
    let netns = |address| pods.iter().find(|pod| pod.ips().contains(&address)).map_or(&node.outside, |pod| &pod.netns);
    let (writer, read) = (node.enter(Writer::open).unwrap(), || node.enter(nft::read).unwrap().unwrap());
    let rest = read();
    let denied = || Direction::BOTH.map(|direction| node.enter(|| read_denied(direction)).unwrap().unwrap().1);

    let mut verdicts = [0; 3];
    for seed in 0..6 {
        let local = pods.iter().map(|pod| (pod.host_interface().into(), pod.ips())).collect();
        let mut cluster = RandomCluster::new(seed, local, remote.clone());
        let mut part =
            PolicyPart::new(PolicyRules { audits: false, logs: true, probes: true }, &cluster.change()).unwrap();
        writer.commit(&Transaction::difference(&read(), &part.join(rest.clone()))).unwrap();
        for round in 0..50 {
            writer.commit(&part.apply(&cluster.change()).unwrap()).unwrap();
            assert_eq!(read().difference(&part.join(rest.clone())), None, "seed {seed}, round {round}");
            for _ in 0..12 {
                let flow = cluster.flow();
                if flow.port.is_none() {
                    // Without ports, an earlier flow in the other direction would make this one its reply.
                    node.enter(|| {
                        berth_dataplane::conntrack::delete_where(|it| it.original == [flow.destination, flow.source])
                    })
                    .unwrap();
                }
                let (before, mut attempt) =
                    (denied(), Attempt::start(flow, [flow.source, flow.destination].map(netns)));
                let mut denial = None;
                wait_for(&format!("a verdict on {flow:?}"), || {
                    denial = Direction::BOTH.into_iter().find(|it| denied()[*it as usize] > before[*it as usize]);
                    attempt.poll() || attempt.poll() || denial.is_some()
                });
                let expected = cluster.denial(flow);
                assert_eq!(
                    (denial, attempt.has_passed),
                    (expected, expected.is_none()),
                    "seed {seed}, round {round}: {flow:?}\n{}",
                    read()
                );
                verdicts[expected.map_or(2, |direction| direction as usize)] += 1;
            }
        }
    }
    assert!(verdicts.iter().all(|count| *count > 300), "denied by ingress, by egress, and allowed: {verdicts:?}");
}
