//! Leases that write and remove the tunnel's headers do it as the VXLAN device does.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::io::Read;

use aya::util::KernelVersion;
use berth_tests::lab::{
    Capture, Family, Launch, Netns, Node, Packet, Pair, Pod, Protocol, deliver, released, wait_for,
};

use crate::changes::{keep_busy, passes};
use crate::world::{CHAT, Mode, World, chat, chat_sized, cluster_ip, listen};

/// Where the inner IP header starts, after the outer one.
const INNER: usize = 8 + 8 + 14;

/// A pod on each of two nodes whose tunnel runs over `underlay`.
struct Link {
    near: World,
    far: World,
    client: Pod,
    server: Pod,
    underlay: Family,
    /// The nodes' error counts before their agents started. Kernel 6.1 counts some while the lab plugs them in.
    first_errors: [BTreeMap<String, u64>; 2],
}

impl Link {
    fn new(mode: Mode, underlay: Family) -> Self {
        Self::between([mode; 2], underlay, |far| far)
    }

    fn between([near, far]: [Mode; 2], underlay: Family, adjust: impl Fn(Launch) -> Launch) -> Self {
        let [a, b] = Node::several();
        let first_errors = [errors(&a), errors(&b)];
        let launch = |mode: Mode, own, peer| mode.agent(own).peered_over(underlay, own, peer).args(["--tunnel=always"]);
        let (agent_a, agent_b) = (launch(near, &a, &b).start(), adjust(launch(far, &b, &a)).start());
        let (near, far) = (World { mode: near, agent: agent_a, node: a }, World { mode: far, agent: agent_b, node: b });
        for world in [&near, &far] {
            world.agent.wait_status("the peer's routes", |status| status["peers"]["tunnelled"] == 1);
        }
        Self { client: near.pod(), server: far.pod(), near, far, underlay, first_errors }
    }

    /// Runs `scenario` over each underlay, and requires one outcome in all modes.
    fn each<T: PartialEq + Debug>(scenario: impl Fn(Self) -> T) {
        for underlay in Family::BOTH {
            println!("underlay {underlay:?}");
            Mode::each(|mode| scenario(Self::new(mode, underlay)));
        }
    }

    /// A flow whose packets have been seen to skip the device wherever the fast path is on.
    #[track_caller]
    fn open(&self, protocol: Protocol, family: Family) -> Pair {
        let pair = Pair::open(protocol, &self.client, &self.server, self.server.ip(family));
        for world in [&self.near, &self.far] {
            self.skips_the_device(world, &pair, 64);
        }
        pair
    }

    /// Chats until the node's device sees few of the packets. With the fast path off it must see all.
    #[track_caller]
    fn skips_the_device(&self, world: &World, pair: &Pair, size: usize) {
        // The manual's limit for old kernels.
        let unwraps = self.underlay == Family::of(pair.local().ip())
            || KernelVersion::current().unwrap() >= KernelVersion::new(6, 3, 0);
        let wanted = [world.mode == Mode::Off, world.mode == Mode::Off || !unwraps];
        wait_for("the flow to skip the tunnel's device", || {
            let before = device_packets(world);
            chat_sized(pair, size);
            let seen = device_packets(world).into_iter().zip(before).map(|(after, before)| after - before);
            seen.zip(wanted).all(|(seen, sees_all)| if sees_all { seen >= CHAT } else { seen < CHAT / 4 })
        });
    }

    /// Has the nodes and the pods make and check every segment and checksum themselves.
    fn without_offloads(&self) {
        for netns in [&*self.near.node, &*self.far.node, &*self.client, &*self.server] {
            netns.sh("ethtool -K eth0 tx off rx off");
        }
    }

    fn wire(&self) -> Capture {
        Capture::start(&self.near.node.outside, "port1")
    }

    /// The outer packet of a datagram from the client.
    fn sample(&self, pair: &Pair, payload: &[u8]) -> Packet {
        let mut wire = self.wire();
        deliver(&pair.client, &pair.server, payload).unwrap();
        wire.wait_packet("the sample", |packet| packet.bytes.ends_with(payload))
    }

    /// Sends an outer packet to the far node, as if from the near one.
    fn inject(&self, port: &Capture, packet: &[u8]) {
        let (to, from) = (self.far.node.mac("eth0"), self.near.node.mac("eth0"));
        port.inject(&[&to[..], &from, &self.underlay.pick([0x08, 0x00], [0x86, 0xdd]), packet].concat());
    }
}

/// The kernel's error counters that are not zero.
fn errors(netns: &Netns) -> BTreeMap<String, u64> {
    let mut counters: BTreeMap<String, u64> =
        serde_json::from_value(netns.json("nstat -azsj")["kernel"].take()).unwrap();
    counters.retain(|name, count| name.contains("Err") && *count != 0);
    counters
}

/// The packets that the tunnel's device has sent and received.
fn device_packets(world: &World) -> [u64; 2] {
    let link = world.node.json("ip -j -s link show vx-berth");
    ["tx", "rx"].map(|way| link[0]["stats64"][way]["packets"].as_u64().unwrap())
}

fn sum(bytes: &[u8]) -> u16 {
    let words = bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0)));
    words.fold(0, |sum, word| ((u32::from(sum) + word) % 0xffff) as u16)
}

fn header_len(packet: &Packet) -> usize {
    packet.bytes.len() - packet.transport().len()
}

/// The checksum's field counts, so this is zero when that is right.
fn transport_sum(packet: &Packet) -> u16 {
    let addresses = if packet.source.is_ipv4() { &packet.bytes[12..20] } else { &packet.bytes[8..40] };
    let len = (packet.transport().len() as u16).to_be_bytes();
    sum(&[addresses, &[0, packet.protocol], &len, packet.transport()].concat())
}

fn inner_of(outer: &Packet) -> Option<Packet> {
    Packet::parse(outer.transport().get(INNER..).filter(|_| outer.destination.port() == 4789)?)
}

/// Makes an outer packet's checksums right again after an edit.
fn resealed(mut bytes: Vec<u8>) -> Vec<u8> {
    let at = header_len(&Packet::parse(&bytes).unwrap());
    for start in [0, at + INNER] {
        if bytes[start] >> 4 == 4 {
            bytes[start + 10..][..2].fill(0);
            let checksum = !sum(&bytes[start..][..20]);
            bytes[start + 10..][..2].copy_from_slice(&checksum.to_be_bytes());
        }
    }
    bytes[at + 6..][..2].fill(0);
    let checksum = !transport_sum(&Packet::parse(&bytes).unwrap());
    bytes[at + 6..][..2].copy_from_slice(&checksum.to_be_bytes());
    bytes
}

fn set_ecn(header: &mut [u8], ecn: u8) {
    header[1] = if header[0] >> 4 == 4 { header[1] & !3 | ecn } else { header[1] & !0x30 | ecn << 4 };
}

#[test]
fn the_wire_has_the_same_headers_and_right_checksums() {
    Link::each(|link| {
        link.without_offloads();
        let (mut wire, mut shapes, mut ports) = (link.wire(), BTreeSet::new(), BTreeMap::new());
        for (family, protocol) in Family::BOTH.into_iter().flat_map(|family| Protocol::BOTH.map(|it| (family, it))) {
            let pair = link.open(protocol, family);
            for size in [1, 333, 1300] {
                link.skips_the_device(&link.near, &pair, size);
            }
        }
        for outer in wire.packets() {
            let is_of_a_pod = |it: &Packet| Family::BOTH.iter().any(|family| link.client.ip(*family) == it.source.ip());
            let Some(inner) = inner_of(outer).filter(is_of_a_pod) else { continue };
            assert_eq!([outer, &inner].map(transport_sum), [0, 0], "{outer:?}");
            assert!([outer, &inner].iter().all(|it| it.source.is_ipv6() || sum(&it.bytes[..20]) == 0), "{outer:?}");
            // All but the lengths, the ID, the source port and the checksums.
            let fixed =
                link.underlay.pick([&outer.bytes[..2], &outer.bytes[6..10]], [&outer.bytes[..4], &outer.bytes[6..8]]);
            shapes.insert((
                fixed.concat(),
                outer.source.ip(),
                outer.destination,
                outer.transport()[8..INNER].to_vec(),
                inner.ttl,
            ));
            if inner.protocol == 17 {
                assert_eq!(*ports.entry(inner.source).or_insert(outer.source.port()), outer.source.port());
            }
        }
        assert_eq!(shapes.len(), 2, "one for each inner family: {shapes:?}");
        shapes
    });
}

#[test]
fn flows_have_outer_ports_and_packets_have_ids_of_their_own() {
    let link = Link::new(Mode::On, Family::V4);
    let pairs: Vec<_> = (0..16).map(|_| link.open(Protocol::Udp, Family::V6)).collect();
    let samples = |pair| [b"first", b"later"].map(|payload| (chat(pair), link.sample(pair, payload)).1);
    let packets: Vec<_> = pairs.iter().flat_map(samples).collect();
    let ports = BTreeSet::from_iter(packets.iter().map(|packet| packet.source.port()));
    let ids = BTreeSet::from_iter(packets.iter().map(|packet| packet.bytes[4..6].to_vec()));
    assert!((12..=16).contains(&ports.len()) && ids.len() > 24, "{ports:?} {ids:?}");
}

#[test]
fn bulk_data_arrives_whole_with_each_kind_of_offload() {
    Link::each(|link| {
        let pairs = Family::BOTH.map(|family| link.open(Protocol::Tcp, family));
        let outside = &link.near.node.outside;
        for features in
            ["tx on", "tx-udp_tnl-segmentation off tx-udp_tnl-csum-segmentation off gro on", "tx off rx off"]
        {
            for (world, port) in [(&link.near, "port1"), (&link.far, "port2")] {
                world.node.sh(&format!("ethtool -K eth0 {features}"));
                outside.sh(&format!("ethtool -K {port} tso {}", if features == "tx on" { "on" } else { "off" }));
            }
            for pair in &pairs {
                link.near.carries(&link.client, || chat_sized(pair, 30_000));
                link.far.carries(&link.server, || chat_sized(pair, 30_000));
            }
        }
        // TCP would hide a segment that the receiver refuses.
        assert_eq!([errors(&link.near.node), errors(&link.far.node)], link.first_errors);
        assert_eq!([errors(&link.client), errors(&link.server)], [BTreeMap::new(), BTreeMap::new()]);
    });
}

#[test]
fn a_translated_flow_skips_the_device() {
    Link::each(|link| {
        for family in Family::BOTH {
            let server = listen(&link.server, Protocol::Tcp, family);
            link.near.serve(cluster_ip(family), server.address);
            let pair = server.pair(&link.client, None, cluster_ip(family));
            link.skips_the_device(&link.near, &pair, 64);
            link.without_offloads();
            link.skips_the_device(&link.near, &pair, 777);
        }
    });
}

#[test]
fn a_node_of_the_first_release_or_without_the_fast_path_is_a_working_peer() {
    for underlay in Family::BOTH {
        let old = || Link::between([Mode::On; 2], underlay, |far| far.program(released("berth")));
        for link in [Link::between([Mode::On, Mode::Off], underlay, |far| far), old()] {
            link.without_offloads();
            for (family, protocol) in
                Family::BOTH.into_iter().flat_map(|it| Protocol::BOTH.map(|protocol| (it, protocol)))
            {
                let pair = Pair::open(protocol, &link.client, &link.server, link.server.ip(family));
                link.skips_the_device(&link.near, &pair, 1001);
            }
        }
    }
}

#[test]
fn congestion_marks_cross_as_rfc_6040_says() {
    Link::each(|link| {
        link.without_offloads();
        let port = Capture::start(&link.far.node.outside, "port2");
        for family in Family::BOTH {
            let pair = link.open(Protocol::Udp, family);
            let set_tos = |tos| {
                family.pick(socket2::Socket::set_tos_v4 as fn(_, _) -> _, socket2::Socket::set_tclass_v6)(
                    &pair.client,
                    tos,
                )
            };
            let sent = [0, 1, 2, 3].map(|ecn| {
                set_tos(ecn).unwrap();
                chat(&pair);
                link.sample(&pair, b"marked")
            });
            assert_eq!(sent.each_ref().map(|outer| outer.tos), [0, 1, 2, 2]);

            let mut arrivals = Capture::start(&link.server, "eth0");
            let unchanged = [0, 1, 2, 3].map(Some);
            let table = [unchanged, [0, 1, 1, 3].map(Some), unchanged, [None, Some(3), Some(3), Some(3)]];
            for (outer_ecn, row) in (0..).zip(table) {
                for (outer, outcome) in sent.iter().zip(row) {
                    chat(&pair);
                    let mut bytes = outer.bytes.clone();
                    set_ecn(&mut bytes, outer_ecn);
                    link.inject(&port, &resealed(bytes));
                    outcome.inspect(|_| (&pair.server).read_exact(&mut [0; 6]).unwrap());
                }
            }
            let arrived = arrivals.packets().iter().filter(|it| it.bytes.ends_with(b"marked"));
            assert!(arrived.clone().all(|it| it.source.is_ipv6() || sum(&it.bytes[..20]) == 0));
            assert_eq!(Vec::from_iter(arrived.map(|it| it.tos)), Vec::from_iter(table.into_iter().flatten().flatten()));
        }
    });
}

#[test]
fn no_copy_of_a_leased_packet_gets_past_a_check_that_the_stack_makes() {
    Link::each(|link| {
        link.without_offloads();
        let port = Capture::start(&link.far.node.outside, "port2");
        for family in Family::BOTH {
            let pair = link.open(Protocol::Udp, family);
            let outer = link.sample(&pair, b"stray!!");
            let (udp, mut arrivals) = (header_len(&outer), Capture::start(&link.server, "eth0"));
            let flipped = |at: usize| {
                let mut bytes = outer.bytes.clone();
                bytes[at] ^= 0x48;
                bytes
            };
            // The sender, the VXLAN flags, the VNI and the inner destination MAC.
            let mut forgeries =
                Vec::from([link.underlay.pick(15, 23), udp + 8, udp + 12, udp + 21].map(flipped).map(resealed));
            forgeries.extend(link.underlay.pick(Some(flipped(10)), None));
            for forgery in forgeries {
                chat(&pair);
                // Several, as the first could earn a lease for the rest.
                (0..3).for_each(|_| link.inject(&port, &forgery));
            }
            // Damage on the way shows in the inner checksum too.
            link.inject(&port, &flipped(outer.bytes.len() - 1));
            deliver(&pair.client, &pair.server, b"genuine").unwrap();
            assert!(!arrivals.packets().iter().any(|packet| packet.bytes.ends_with(b"stray!!")));
            link.inject(&port, &outer.bytes);
            arrivals.wait_packet("an exact copy", |packet| packet.bytes.ends_with(b"stray!!"));
        }
    });
}

#[test]
fn a_rule_on_the_outer_packets_holds_within_a_second_with_no_agent() {
    Mode::each(|mode| {
        let mut link = Link::new(mode, Family::V4);
        let pair = link.open(Protocol::Udp, Family::V4);
        link.near.agent.kill();
        for (hook, [from, to]) in [("output", [&pair.client, &pair.server]), ("input", [&pair.server, &pair.client])] {
            link.near.foreign_rules(hook, "udp dport 4789 drop");
            keep_busy(&[&pair]);
            assert!(!passes(from, to) && passes(to, from), "{hook}");
        }
    });
}

#[test]
fn a_mark_on_the_outer_packets_or_a_qdisc_on_the_device_gets_every_packet() {
    let link = Link::new(Mode::On, Family::V4);
    let pair = link.open(Protocol::Udp, Family::V4);
    let sees_all = |ways: [bool; 2]| {
        wait_for("the device to see the flow", || {
            let before = device_packets(&link.near);
            chat(&pair);
            let after = device_packets(&link.near);
            [0, 1].map(|way| after[way] - before[way] >= CHAT) == ways
        });
    };
    link.near.foreign_rules("output", "udp dport 4789 meta mark set 0x20");
    sees_all([true, false]);
    link.near.foreign_rules("input", "udp dport 4789 meta mark set 0x20");
    // The inner packets inherit this mark, and a flow with a marked half has no lease.
    sees_all([true, true]);
    link.near.foreign_rules("input", "");
    sees_all([false, false]);
    link.near.node.sh("tc qdisc add dev vx-berth root tbf rate 1gbit burst 1mb latency 50ms");
    sees_all([true, true]);
}

#[test]
fn a_packet_that_the_stack_would_fragment_is_left_to_it() {
    Mode::each(|mode| {
        let link = Link::new(mode, Family::V4);
        let (pair, far) = (link.open(Protocol::Udp, Family::V4), link.far.node.ip(Family::V4));
        link.near.node.ip_batch(&format!("route add {} dev eth0 mtu lock 1000", far));
        keep_busy(&[&pair]);
        assert!(passes(&pair.client, &pair.server));
        let mut wire = link.wire();
        // The node may also answer that the packet is too large.
        (0..20).for_each(|_| _ = pair.client.send(&[7; 1200]));
        wire.wait_packet("a part of one", |it| it.destination.ip() == far && it.bytes.len() > 900);
        let sizes = wire.packets().iter().filter(|it| it.destination.ip() == far).map(|it| it.bytes.len());
        assert!(sizes.max().is_some_and(|most| most <= 1000));
    });
}
