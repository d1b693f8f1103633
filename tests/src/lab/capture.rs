//! Capturing the IP packets that cross an interface.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::net::if_::if_nametoindex;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, Socket, Type};

use super::{Mac, Netns, wait_some};

/// An IP packet. Ports are 0 unless it holds a TCP or UDP header.
#[derive(Clone, Debug)]
pub struct Packet {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The IP protocol number; for IPv6, the first next header.
    pub protocol: u8,
    pub ttl: u8,
    /// DSCP and ECN.
    pub tos: u8,
    /// From the IP header on.
    pub bytes: Vec<u8>,
    /// The source of its frame. Zeros unless it was captured.
    pub sender: Mac,
    header: usize,
}

impl Packet {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let field = |at: usize| bytes.get(at).copied();
        let word = |at: usize| Some(u16::from_be_bytes([field(at)?, field(at + 1)?]));
        let v4 = |at: usize| Some(IpAddr::from(*bytes.get(at..)?.first_chunk::<4>()?));
        let v6 = |at: usize| Some(IpAddr::from(*bytes.get(at..)?.first_chunk::<16>()?));
        let (source, destination, protocol, ttl, tos, header, leads) = match field(0)? >> 4 {
            4 => (
                v4(12)?,
                v4(16)?,
                field(9)?,
                field(8)?,
                field(1)?,
                usize::from(field(0)? & 15) * 4,
                word(6)? & 0x1fff == 0,
            ),
            6 => (v6(8)?, v6(24)?, field(6)?, field(7)?, (word(0)? >> 4) as u8, 40, true),
            _ => return None,
        };
        let has_ports = leads && matches!(i32::from(protocol), libc::IPPROTO_TCP | libc::IPPROTO_UDP);
        let port = |at| if has_ports { word(header + at) } else { Some(0) };
        let (source, destination) = (SocketAddr::new(source, port(0)?), SocketAddr::new(destination, port(2)?));
        Some(Self { source, destination, protocol, ttl, tos, bytes: bytes.to_vec(), sender: [0; 6], header })
    }

    /// What follows the IP header.
    pub fn transport(&self) -> &[u8] {
        self.bytes.get(self.header..).unwrap_or_default()
    }

    /// The flags of a TCP segment, or 0.
    pub fn tcp_flags(&self) -> u8 {
        if i32::from(self.protocol) == libc::IPPROTO_TCP { self.transport().get(13).copied().unwrap_or(0) } else { 0 }
    }
}

/// The packets that an Ethernet interface sends and receives. The kernel holds 64 MB between two reads.
pub struct Capture {
    socket: Socket,
    packets: Vec<Packet>,
    /// Whose MAC each ARP packet and neighbour advertisement has given for which address.
    claims: Vec<(IpAddr, Mac)>,
}

impl Capture {
    #[track_caller]
    pub fn start(netns: &Netns, interface: &str) -> Self {
        let (socket, index) = netns.enter(|| (Socket::new(Domain::PACKET, Type::RAW, None), if_nametoindex(interface)));
        let socket = socket.expect("root can open a packet socket");
        setsockopt(&socket, RcvBufForce, &(64 << 20)).expect("root can size a buffer");
        socket.set_nonblocking(true).expect("a socket can be non-blocking");
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: index.expect("the interface exists").cast_signed(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the pointer and the length describe `address`, which outlives the call.
        let bound =
            unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) };
        assert_eq!(bound, 0, "cannot capture on {interface}: {}", std::io::Error::last_os_error());
        Self { socket, packets: Vec::new(), claims: Vec::new() }
    }

    /// Sends a whole Ethernet frame out of the interface.
    #[track_caller]
    pub fn inject(&self, frame: &[u8]) {
        // A veth with a receive thread refuses frames while that thread's queue is full.
        super::wait_for("room for the frame", || match self.socket.send(frame) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => false,
            sent => sent.expect("the frame can be sent") == frame.len(),
        });
    }

    /// Every IP packet so far.
    pub fn packets(&mut self) -> &[Packet] {
        let mut frame = vec![0; 1 << 17];
        while let Ok(length) = (&self.socket).read(&mut frame) {
            let sender = *frame[6..].first_chunk().expect("the buffer is long");
            match frame.get(12..length).unwrap_or_default() {
                [0x08, 0x00, packet @ ..] | [0x86, 0xdd, packet @ ..] => {
                    let Some(packet) = Packet::parse(packet) else { continue };
                    let advertised = packet.transport().strip_prefix(&[136]).filter(|_| packet.protocol == 58);
                    let target = advertised.and_then(|rest| rest.get(7..)?.first_chunk::<16>());
                    self.claims.extend(target.map(|target| ((*target).into(), sender)));
                    self.packets.push(Packet { sender, ..packet });
                }
                [0x08, 0x06, arp @ ..] => {
                    self.claims
                        .extend(arp.get(14..).and_then(<[u8]>::first_chunk::<4>).map(|it| ((*it).into(), sender)));
                }
                _ => {}
            }
        }
        &self.packets
    }

    /// The MAC of each host that has said by ARP or NDP that it has the address, in order.
    pub fn claimants(&mut self, address: IpAddr) -> Vec<Mac> {
        self.packets();
        self.claims.iter().filter(|(claimed, _)| *claimed == address).map(|(_, mac)| *mac).collect()
    }

    /// Waits for a packet that satisfies `wanted`.
    #[track_caller]
    pub fn wait_packet(&mut self, what: &str, wanted: impl Fn(&Packet) -> bool) -> Packet {
        wait_some(what, || self.packets().iter().find(|packet| wanted(packet)).cloned())
    }
}
