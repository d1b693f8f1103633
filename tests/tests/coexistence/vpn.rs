//! A VPN between two nodes that, like WireGuard, carries the addresses of its two ends and no others.

use std::fs::File;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use berth_tests::lab::Netns;
use nix::poll::{PollFd, PollFlags, poll};

/// The device `vpn0` on each node, until dropped.
pub struct Vpn {
    stop: Arc<AtomicBool>,
    pump: Option<JoinHandle<()>>,
}

fn tun(netns: &Netns) -> File {
    let file = netns.enter(|| File::options().read(true).write(true).open("/dev/net/tun")).expect("the kernel has tun");
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..4].copy_from_slice(b"vpn0");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the request is as long as the `ifreq` that the call reads and writes.
    assert_eq!(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
    file
}

fn ends(packet: &[u8]) -> Option<[IpAddr; 2]> {
    let v4 = |at: usize| packet.get(at..)?.first_chunk::<4>().map(|bytes| IpAddr::from(*bytes));
    let v6 = |at: usize| packet.get(at..)?.first_chunk::<16>().map(|bytes| IpAddr::from(*bytes));
    Some(if packet.first()? >> 4 == 4 { [v4(12)?, v4(16)?] } else { [v6(8)?, v6(24)?] })
}

impl Vpn {
    pub fn between(nodes: [&Netns; 2], addresses: [&str; 2], prefix: u8, mtu: u32) -> Self {
        let devices = nodes.map(tun);
        for (node, address) in nodes.iter().zip(addresses) {
            node.ip_batch(&format!("link set vpn0 mtu {mtu} up\naddress add {address}/{prefix} dev vpn0"));
        }
        let allowed: [IpAddr; 2] = addresses.map(|address| address.parse().unwrap());
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let pump = thread::spawn(move || {
            let mut packet = [0; 2048];
            while !stopped.load(Relaxed) {
                let mut ready = devices.each_ref().map(|device| PollFd::new(device.as_fd(), PollFlags::POLLIN));
                _ = poll(&mut ready, 50_u8);
                for from in [0, 1].into_iter().filter(|from| ready[*from].any() == Some(true)) {
                    let len = (&devices[from]).read(&mut packet).unwrap_or(0);
                    if ends(&packet[..len]) == Some([allowed[from], allowed[1 - from]]) {
                        _ = (&devices[1 - from]).write(&packet[..len]);
                    }
                }
            }
        });
        Self { stop, pump: Some(pump) }
    }
}

impl Drop for Vpn {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.pump.take().map(JoinHandle::join);
    }
}
