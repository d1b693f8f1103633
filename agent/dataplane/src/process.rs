//! The agent's own process: its claim on the node, and its memory.

use std::{
    io::ErrorKind,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

/// Refuses a second agent in this network namespace, whatever its folders. The claim is an
/// abstract socket, so it needs no disk and ends with the process.
pub fn claim_node() -> Result<Option<UnixListener>> {
    let address = SocketAddr::from_abstract_name("berth-agent")?;
    // A predecessor that was just killed may take a moment to let go.
    for _ in 0..40 {
        match UnixListener::bind_addr(&address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => std::thread::sleep(Duration::from_millis(50)),
            bound => return bound.map(Some).context("cannot claim the node"),
        }
    }
    let holder = socket_owner(&address);
    // Anybody can take an abstract name, and must not keep berth from starting by that.
    if holder.is_none_or(|uid| uid != 0 && uid != nix::unistd::geteuid().as_raw()) {
        tracing::warn!("another user's process holds the socket @berth-agent, so a second agent would go unnoticed");
        return Ok(None);
    }
    bail!("another berth agent is running on this node; stop it first")
}

fn socket_owner(address: &SocketAddr) -> Option<u32> {
    let address = address.clone();
    let (sender, receiver) = std::sync::mpsc::channel();
    // Connecting blocks while the holder's backlog is full.
    std::thread::spawn(move || sender.send(UnixStream::connect_addr(&address)));
    let stream = receiver.recv_timeout(Duration::from_secs(1)).ok()?.ok()?;
    getsockopt(&stream, PeerCredentials).ok().map(|credentials| credentials.uid())
}

/// Makes the allocator give large blocks straight back, and share one heap among the few threads.
pub fn spare_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only tune the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Returns free pages to the kernel, after work that needed many.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only free memory, under the allocator's lock.
    unsafe {
        libc::malloc_trim(0);
    }
}
