//! A pod's network namespace.

use std::{
    fs::{File, OpenOptions},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
};

use anyhow::{Context, Result, bail, ensure};
use berth_proto::clip;
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    nsid::{NsidAttribute, NsidMessage},
};
use nix::{
    sched::{CloneFlags, setns},
    sys::statfs::{NSFS_MAGIC, fstatfs},
};

use super::connection::{Netlink, parse};
use crate::socket;

/// Holding one keeps the namespace alive, and with it the veth that says the pod is. Drop it soon.
pub struct Namespace {
    pub(super) file: File,
    pub(super) netlink: Netlink,
}

impl Namespace {
    /// Opens `passed`, or else `path`. Must run on a thread that no async runtime shares.
    pub fn open(path: &str, passed: Option<&OwnedFd>) -> Result<Self> {
        let shown = clip(path, 200);
        ensure!(path.starts_with('/'), "the namespace path {shown:?} is not absolute");
        // O_PATH first: opening a device or a pipe for real could block or have effects.
        let by_path = || OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path).map(OwnedFd::from);
        let handle = passed.map_or_else(by_path, OwnedFd::try_clone);
        let handle = handle.with_context(|| format!("cannot open the namespace {shown:?}"))?;
        ensure!(fstatfs(&handle)?.filesystem_type() == NSFS_MAGIC, "{shown:?} is not a network namespace");
        let file = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?;
        let (pod, node) = (file.metadata()?, home()?.metadata()?);
        if (pod.dev(), pod.ino()) == (node.dev(), node.ino()) {
            bail!("{shown:?} is the node's own network namespace, not a pod's");
        }
        let netlink =
            inside(&file, Netlink::open).with_context(|| format!("{shown:?} is not a network namespace"))??;
        // What berth makes in a pod is the pod's, so it bears the number that `ip` would give it.
        let socket = netlink.socket.with_small_buffer();
        Ok(Self { file, netlink: Netlink { socket, protocol: libc::RTPROT_BOOT, export_table: None } })
    }

    pub fn has_link(&mut self, name: &str) -> Result<bool> {
        Ok(self.netlink.link(name)?.is_some())
    }

    pub(super) fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        inside(&self.file, work)
    }

    /// The id by which `host` knows this namespace.
    pub(super) fn id(&self, host: &mut Netlink) -> socket::Result<Option<i32>> {
        let mut query = NsidMessage::default();
        query.attributes.push(NsidAttribute::Fd(self.file.as_raw_fd() as u32));
        host.get(Rtm::GetNsId(query), |message| {
            let Rtm::NewNsId(answer) = parse(message)? else { return None };
            answer.attributes.iter().find_map(|attribute| match attribute {
                NsidAttribute::Id(id) => Some(*id),
                _ => None,
            })
        })
    }
}

fn home() -> Result<&'static File> {
    static HOME: std::sync::LazyLock<std::io::Result<File>> =
        std::sync::LazyLock::new(|| File::open("/proc/thread-self/ns/net"));
    HOME.as_ref().map_err(|error| anyhow::anyhow!("cannot open the node's network namespace: {error}"))
}

fn inside<T>(namespace: &File, work: impl FnOnce() -> T) -> Result<T> {
    let home = home()?;
    setns(namespace, CloneFlags::CLONE_NEWNET)?;
    let result = work();
    // Going on would apply the node's changes to a pod. A restart loses nothing.
    setns(home, CloneFlags::CLONE_NEWNET).expect("a thread that has left the node's namespace can return to it");
    Ok(result)
}
