//! Where the agent keeps its things. Every command on a node takes these, so that one set of flags serves all.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use berth_proto::{
    client,
    wire::{DEFAULT_SOCKET, Request},
};
use serde::de::DeserializeOwned;

#[derive(Debug, clap::Args)]
pub struct Location {
    /// The agent's Unix socket, which the CNI plugin and berth's commands connect to.
    #[arg(long, env = "BERTH_SOCKET", value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// The directory of the store, the agent's database state.db.
    #[arg(long, env = "BERTH_STATE_DIR", value_name = "DIR", default_value = "/var/lib/berth")]
    pub state_dir: PathBuf,

    /// Where the BPF file system is mounted.
    #[arg(long, env = "BERTH_BPFFS", value_name = "DIR", default_value = "/sys/fs/bpf")]
    pub bpffs: PathBuf,
}

impl Location {
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let answer = client::ask(&self.socket, request, Duration::from_secs(10)).with_context(|| {
            let socket = self.socket.display();
            format!("cannot ask the agent at {socket}; run this as root on a node where it runs, or give --socket")
        })?;
        Ok(answer?)
    }
}

/// Also reads an IPv4 address in brackets, so that a manifest can say `[$(HOST_IP)]:9743` for either family.
pub fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let unbracketed = || text.strip_prefix('[')?.replacen("]:", ":", 1).parse().ok();
    text.parse().ok().or_else(unbracketed).ok_or("write ADDRESS:PORT, as in 192.0.2.1:9743 or [2001:db8::1]:9743")
}
