//! Attaches the programs to devices so that they stay when the agent goes: by pinned TCX links,
//! or before kernel 6.6 by clsact filters.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf,
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        links::{FdLink, PinnedLink},
        tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
    },
};
use berth_proto::{
    egress::DEVICE_PREFIX,
    kernel::{BERTH_ID, TUNNEL},
};
use nix::errno::Errno;

use super::programs::{PROGRAMS, program};
use crate::netlink::{Filter, Link, Netlink};

const HANDLE: TcHandle = TcHandle::new(0, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Tcx,
    Clsact,
}

#[derive(Clone, Debug)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub is_pod: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    /// Egress first: it clears the mark and revokes leases, so it must be there whenever ingress is.
    const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];

    fn pick<T>(self, ingress: T, egress: T) -> T {
        if self == Self::Ingress { ingress } else { egress }
    }

    fn attach_type(self) -> TcAttachType {
        self.pick(TcAttachType::Ingress, TcAttachType::Egress)
    }

    fn priority(self) -> u16 {
        BERTH_ID as u16 + self.pick(0, 1)
    }

    fn program(self, device: &Device) -> usize {
        self.pick(0, 3) + usize::from(!device.is_pod) + usize::from(is_tunnel(&device.name))
    }

    fn pin(self, root: &Path, index: u32) -> PathBuf {
        root.join(format!("links/{index}-{}", self.pick("in", "out")))
    }

    /// Whether this direction's filter is in the list of `list`. They differ only to detect a shared ingress qdisc.
    fn has_filter(self, host: &mut Netlink, index: u32, list: Self) -> Result<bool> {
        let filters = host.filters(index, list == Self::Ingress)?;
        Ok(filters.iter().any(|filter| filter.has_handle && filter.priority == self.priority()))
    }

    fn filter(self, device: &str) -> Result<SchedClassifierLink> {
        Ok(SchedClassifierLink::attached(device, self.attach_type(), self.priority(), HANDLE, None)?)
    }
}

fn is_tunnel(name: &str) -> bool {
    name == TUNNEL || name.starts_with(DEVICE_PREFIX)
}

pub fn is_own_filter(filter: &Filter) -> bool {
    Direction::BOTH.iter().any(|direction| direction.priority() == filter.priority)
}

/// A marker folder, which exists if berth added this device's clsact qdisc. `berth cleanup` removes only those qdiscs.
pub fn qdisc_note(root: &Path, index: u32) -> PathBuf {
    root.join(format!("qdiscs/{index}"))
}

/// Whether a redirect would bypass another program's tc rules on the device.
pub fn is_shaped(host: &mut Netlink, link: &Link, is_pod: bool) -> Result<bool> {
    // A redirect to an uplink still passes its egress filters and qdisc. One into a pod or past a tunnel does not.
    let is_skipped = is_pod || is_tunnel(&link.name);
    if is_skipped && !matches!(link.qdisc.as_str(), "noqueue" | "noop") {
        return Ok(true);
    }
    let mut filters = host.filters(link.index, true)?;
    if is_skipped {
        filters.extend(host.filters(link.index, false)?);
    }
    Ok(!filters.iter().all(is_own_filter))
}

/// Removes the programs from a device, however they were attached. `root` is the folder of pins.
pub fn unhook(host: &mut Netlink, root: &Path, index: u32) -> Result<()> {
    unpin(root, index);
    remove_filters(host, index)
}

fn unpin(root: &Path, index: u32) {
    for direction in Direction::BOTH.into_iter().rev() {
        _ = fs::remove_file(direction.pin(root, index));
    }
}

fn remove_filters(host: &mut Netlink, index: u32) -> Result<()> {
    for direction in Direction::BOTH.into_iter().rev() {
        if direction.has_filter(host, index, direction)?
            && let Some(link) = host.link_at(index)?
        {
            // aya detaches a link when it is dropped.
            drop(direction.filter(&link.name)?);
        }
    }
    Ok(())
}

pub struct Hooks {
    ebpf: Ebpf,
    ids: Vec<u32>,
    pub hook: Hook,
    root: PathBuf,
}

impl Hooks {
    pub(super) fn new(mut ebpf: Ebpf, hook: Hook, root: PathBuf) -> Result<Self> {
        let ids = PROGRAMS.iter().map(|name| Ok(program(&mut ebpf, name)?.info()?.id())).collect::<Result<_>>()?;
        Ok(Self { ebpf, ids, hook, root })
    }

    /// Attaches this release's programs. Earlier ones are swapped for them with no gap.
    pub fn attach(&mut self, host: &mut Netlink, device: &Device) -> Result<()> {
        for direction in Direction::BOTH {
            let program = program(&mut self.ebpf, PROGRAMS[direction.program(device)])?;
            match self.hook {
                Hook::Tcx => attach_tcx(program, device, direction, &direction.pin(&self.root, device.index)),
                Hook::Clsact => attach_clsact(program, host, device, direction, &self.root),
            }
            .with_context(|| format!("cannot attach the fast path to {}", device.name))?;
        }
        match self.hook {
            Hook::Tcx => remove_filters(host, device.index)?,
            Hook::Clsact => unpin(&self.root, device.index),
        }
        Ok(())
    }

    pub fn is_attached(&self, host: &mut Netlink, device: &Device) -> Result<bool> {
        for direction in Direction::BOTH {
            let attached = match self.hook {
                Hook::Tcx => tcx_programs(device.index, direction)?.contains(&self.ids[direction.program(device)]),
                Hook::Clsact => direction.has_filter(host, device.index, direction)?,
            };
            if !attached {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The devices that have pins, whether or not they still exist.
    pub fn pinned(&self) -> Vec<u32> {
        let names =
            fs::read_dir(self.root.join("links")).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| name.to_str()?.split_once('-')?.0.parse().ok()).collect()
    }
}

fn attach_tcx(program: &mut SchedClassifier, device: &Device, direction: Direction, pin: &Path) -> Result<()> {
    let mut swap = || -> Result<()> {
        let id = program.attach_to_link(FdLink::from(PinnedLink::from_pin(pin)?).try_into()?)?;
        Ok(program.take_link(id).map(drop)?)
    };
    if swap().is_ok() {
        return Ok(());
    }
    // There is no link, or it has lost its device.
    _ = fs::remove_file(pin);
    pin.parent().map(fs::create_dir_all).transpose()?;
    // Last at ingress, so that others' programs see every packet; first at egress, so that none sees the mark.
    let order = TcAttachOptions::TcxOrder(direction.pick(LinkOrder::last(), LinkOrder::first()));
    let id = program.attach_with_options(&device.name, direction.attach_type(), order)?;
    FdLink::try_from(program.take_link(id)?)?.pin(pin)?;
    Ok(())
}

fn attach_clsact(
    program: &mut SchedClassifier,
    host: &mut Netlink,
    device: &Device,
    direction: Direction,
    root: &Path,
) -> Result<()> {
    let id = if direction.has_filter(host, device.index, direction)? {
        let filter = direction.filter(&device.name)?;
        program.attach_to_link(filter)?
    } else {
        // It may exist already. If it cannot be made, attaching says so.
        if tc::qdisc_add_clsact(&device.name).is_ok() && !device.is_pod {
            _ = fs::create_dir_all(qdisc_note(root, device.index));
        }
        let options = NlOptions { priority: direction.priority(), handle: HANDLE, classid: None };
        program.attach_with_options(&device.name, direction.attach_type(), TcAttachOptions::Netlink(options))?
    };
    let filter = program.take_link(id)?;
    if direction == Direction::Egress && direction.has_filter(host, device.index, Direction::Ingress)? {
        bail!("an ingress qdisc holds the handle that clsact needs");
    }
    // Dropping it would detach it.
    std::mem::forget(filter);
    Ok(())
}

/// The ids of the programs on a TCX hook. A detached link sends no notification, so this is
/// polled; aya's query would open a socket and every program each time.
fn tcx_programs(index: u32, direction: Direction) -> Result<Vec<u32>> {
    const BPF_PROG_QUERY: libc::c_int = 16;
    const BPF_MPROG_MAX: usize = 64;
    /// The query's part of `union bpf_attr`.
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        ifindex: u32,
        attach_type: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        padding: u32,
        unused: [u64; 4],
    }
    let mut ids = vec![0_u32; BPF_MPROG_MAX];
    let (attach_type, count) = (direction.pick(46, 47), ids.len() as u32);
    let mut query = Query { ifindex: index, attach_type, ids: ids.as_mut_ptr() as u64, count, ..Query::default() };
    // SAFETY: the kernel writes only into `query` and at most `count` ids, and both outlive the call.
    let status = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, &raw mut query, size_of::<Query>()) };
    match Errno::result(status) {
        Err(Errno::ENOENT | Errno::ENODEV) => ids.clear(),
        status => status.map(|_| ids.truncate(query.count as usize)).context("cannot list a device's programs")?,
    }
    Ok(ids)
}
