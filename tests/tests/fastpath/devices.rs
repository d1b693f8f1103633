//! Uplinks that are not a plain Ethernet device.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};

use berth_tests::lab::{Crafted, Family, Netns, Node, PATIENCE, Packet, Pair, Protocol};
use nix::poll::{PollFd, PollFlags, poll};
use serde_json::json;

use crate::world::{CHAT, Mode, World, chat};

#[test]
fn a_bridge_is_hooked_rather_than_its_port() {
    Mode::each(|mode| {
        let node = Node::new();
        let [v4, v6] = Family::BOTH;
        node.ip_batch(&format!(
            "address flush dev eth0 scope global
             link add br0 up type bridge mcast_snooping 0
             link set eth0 master br0
             address add {}/24 dev br0
             address add {}/64 dev br0
             route replace default via {} dev br0
             route replace default via {} dev br0
             link show br0",
            node.ip(v4),
            node.ip(v6),
            v4.gateway(),
            v6.gateway()
        ));
        let world = World::on(node, mode, &[]);
        let pod = world.pod();
        world
            .in_both_families(|world, family| Protocol::BOTH.map(|protocol| world.masqueraded(&pod, protocol, family)));
        if mode != Mode::Off {
            assert_eq!(world.agent.status()["fastPath"]["uplinks"], json!(["br0"]));
        }
        assert!(
            world.node.sh("bridge fdb show dev eth0 dynamic").contains("master br0"),
            "the port has learnt nothing"
        );
    });
}

/// Makes `tun0`, and returns the file through which its packets pass.
fn open_tun(netns: &Netns) -> File {
    let tun = netns.enter(|| File::options().read(true).write(true).open("/dev/net/tun")).unwrap();
    // SAFETY: all zeroes are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..4].copy_from_slice(&b"tun0".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF takes an `ifreq`, which outlives the call.
    assert_eq!(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }, 0);
    tun
}

/// Plays the far end of the tunnel for one datagram.
fn answer(mut tun: &File) {
    let mut buffer = [0; 2000];
    let mut next = || {
        let mut ready = [PollFd::new(tun.as_fd(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut ready, 60_000_u16), Ok(1), "nothing entered the tunnel");
        let length = tun.read(&mut buffer).unwrap();
        Packet::parse(&buffer[..length]).expect("an IP packet with no Ethernet header")
    };
    let request = std::iter::repeat_with(&mut next).find(|packet| packet.protocol == 17).unwrap();
    let reply = Crafted::new(Protocol::Udp, request.destination, request.source, &request.transport()[8..]);
    tun.write_all(&reply.frame()[Crafted::IP..]).unwrap();
}

#[test]
fn a_device_without_ethernet_headers_is_left_to_the_stack() {
    Mode::each(|mode| {
        let node = Node::new();
        let tun = open_tun(&node);
        node.ip_batch("link set tun0 up\nroute replace 0.0.0.0/0 dev tun0\nroute replace ::/0 dev tun0");
        World::on(node, mode, &[]).in_both_families(|world, family| {
            let pod = world.pod();
            let server = (family.masqueraded(), 7).into();
            let mut client = Protocol::Udp.socket(&pod, server).unwrap();
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            client.connect(&server.into()).unwrap();
            world.never_carries(&pod, || {
                for serial in (0..CHAT).map(u64::to_be_bytes) {
                    let mut echo = [0; 8];
                    client.write_all(&serial).unwrap();
                    answer(&tun);
                    client.read_exact(&mut echo).unwrap();
                    assert_eq!(echo, serial);
                }
            });
        })
    });
}

#[test]
fn an_uplink_with_someone_elses_tc_filter_is_left_to_the_stack() {
    Mode::each(|mode| {
        let node = Node::new();
        node.sh(
            "tc qdisc add dev eth0 ingress; tc filter add dev eth0 ingress protocol all u32 match u32 0 0 flowid 1:1",
        );
        let world = World::on(node, mode, &[]);
        let (pod, neighbour) = (world.pod(), world.pod());
        world.in_both_families(|world, family| {
            let outbound = Pair::open(Protocol::Udp, &pod, &world.node.outside, family.masqueraded());
            world.never_carries(&pod, || chat(&outbound));
            let local = Pair::open(Protocol::Udp, &pod, &neighbour, neighbour.ip(family));
            world.carries(&pod, || chat(&local));
        });
        world.node.sh("tc filter show dev eth0 ingress")
    });
}
