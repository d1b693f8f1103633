//! Sends probes, and hears of them from berth's rules. No send waits.

use std::{
    net::{IpAddr, UdpSocket},
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use berth_proto::kernel::{BERTH_ID, tunnel_mac};
use nix::sys::socket::{AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, SockaddrLike, sendto, socket};

use super::packet::{Probe, Sighting};
use crate::{
    netlink::{probe_device::ProbeDevice, tunnel::Tunnel},
    nflog::PacketLog,
    nft::{Members, Transaction, Writer, probes_alone},
};

/// Enough for an ICMPv6 error and the headers that it quotes.
const HEADERS: u32 = 128;

/// Fails if the kernel lacks what the rules for probes need. It would then refuse berth's whole table.
pub fn check_support() -> Result<()> {
    let table = probes_alone().compile(&Members::new())?;
    Writer::open()?.check(&Transaction::replace(&table))
}

/// It keeps its socket, since closing a packet socket blocks for an RCU grace period.
pub struct Sender(OwnedFd);

impl Sender {
    pub fn open() -> Result<Self> {
        let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None);
        socket.map(Self).context("cannot open a packet socket, which needs NET_RAW")
    }

    /// Sends the probe as a pod would.
    pub fn send(&self, device: ProbeDevice, probe: &Probe) -> Result<()> {
        let frame = probe.frame(ProbeDevice::INLET_MAC, ProbeDevice::MAC).context("the probe has two families")?;
        let inlet = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_ifindex: device.inlet.cast_signed(),
            sll_protocol: 0,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the pointer is to a whole `sockaddr_ll`, which outlives the call.
        let inlet = unsafe { LinkAddr::from_raw((&raw const inlet).cast(), None) }.context("no packet address")?;
        Ok(sendto(self.0.as_raw_fd(), &frame, &inlet, MsgFlags::MSG_DONTWAIT).map(drop)?)
    }
}

/// Sends the probe to the tunnel's end at `remote`, whatever the routes say.
pub fn send_through_tunnel(tunnel: Tunnel, remote: IpAddr, probe: &Probe) -> Result<()> {
    const HAS_VNI: [u8; 4] = [0x08, 0, 0, 0];
    let frame = probe.frame(tunnel_mac(tunnel.endpoint), tunnel_mac(remote)).context("the probe has two families")?;
    let socket = UdpSocket::bind((tunnel.endpoint, 0))?;
    socket.set_nonblocking(true)?;
    socket.send_to(&[HAS_VNI.as_slice(), &(BERTH_ID << 8).to_be_bytes(), &frame].concat(), (remote, tunnel.port))?;
    Ok(())
}

pub struct Receiver(PacketLog);

impl Receiver {
    pub fn open() -> Result<Self> {
        let log = PacketLog::open(BERTH_ID as u16, HEADERS);
        log.map(Self).with_context(|| format!("cannot listen to the netfilter log group {BERTH_ID}"))
    }

    pub fn wait(&mut self) -> Result<Vec<Sighting>> {
        Ok(self.0.wait()?.filter_map(|packet| Sighting::read(packet.bytes, packet.device)).collect())
    }
}
