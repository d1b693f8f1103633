//! The socket options of linux/netfilter_ipv4/ip_tables.h, which IPv6 shares.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use berth_proto::net::Family;
use nix::{
    errno::Errno,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};

use super::table::{Edit, HOOKS, Table};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const SET_REPLACE: i32 = 64;
const SET_ADD_COUNTERS: i32 = 65;
/// Every request starts with the table's name in this many bytes.
const NAME: usize = 32;
/// The name, one 32-bit field, and padding.
const SHORT_HEADER: usize = 40;
/// A rule's packet and byte counts.
const COUNTER: usize = 16;

/// An ordinary socket, through which one table is reached. iptables uses a raw one, which needs NET_RAW.
pub struct TableSocket {
    socket: OwnedFd,
    family: Family,
    name: [u8; NAME],
}

impl TableSocket {
    pub fn open(family: Family, table: &str) -> io::Result<Self> {
        let domain = family.pick(AddressFamily::Inet, AddressFamily::Inet6);
        let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        Ok(Self { socket, family, name: std::array::from_fn(|at| table.as_bytes().get(at).copied().unwrap_or(0)) })
    }

    /// Fails with `WouldBlock` if the table changed meanwhile.
    pub fn read(&self) -> io::Result<Table> {
        let info = self.info()?;
        let [valid_hooks, hooks @ .., _, size] = info;
        let mut bytes = request(&self.name, &[size], SHORT_HEADER + size as usize);
        self.get(GET_ENTRIES, &mut bytes)?;
        if self.info()? != info {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        bytes.drain(..SHORT_HEADER);
        Table::new(self.family, valid_hooks, hooks, bytes)
    }

    /// Swaps the table in one step, and carries the counters over. Fails with `WouldBlock` if it changed since `old`.
    pub fn replace(&self, old: &Table, new: &Edit) -> io::Result<()> {
        let mut counters = vec![[0u8; COUNTER]; old.len()];
        let request = replace_request(&self.name, old, new, &mut counters);
        // SAFETY: the request's pointer is to `counters`, which has room for as many as the request announces.
        unsafe { self.set(SET_REPLACE, &request) }?;

        let request = counters_request(&self.name, new, &counters);
        // SAFETY: this request holds no pointer.
        match unsafe { self.set(SET_ADD_COUNTERS, &request) } {
            // Someone has replaced the table again, and only statistics are lost.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            outcome => outcome,
        }
    }

    /// The valid hooks, their first and last entries, the number of entries, and their size.
    fn info(&self) -> io::Result<[u32; 2 * HOOKS + 3]> {
        let mut bytes = request(&self.name, &[0; 2 * HOOKS + 3], 0);
        self.get(GET_INFO, &mut bytes)?;
        let words = bytes[NAME..].as_chunks().0;
        Ok(std::array::from_fn(|index| u32::from_ne_bytes(words[index])))
    }

    fn level(&self) -> i32 {
        self.family.pick(libc::IPPROTO_IP, libc::IPPROTO_IPV6)
    }

    fn get(&self, option: i32, bytes: &mut [u8]) -> io::Result<()> {
        let mut length = bytes.len() as libc::socklen_t;
        // SAFETY: the pointer and the length describe `bytes`, and these options write nowhere else.
        let outcome = unsafe {
            libc::getsockopt(self.socket.as_raw_fd(), self.level(), option, bytes.as_mut_ptr().cast(), &raw mut length)
        };
        Ok(Errno::result(outcome).map(drop)?)
    }

    /// # Safety
    /// Any pointer inside `request` must be valid for what `option` writes through it.
    unsafe fn set(&self, option: i32, request: &[u8]) -> io::Result<()> {
        let length = request.len() as libc::socklen_t;
        // SAFETY: the pointer and the length describe `request`, and the caller guarantees any pointer inside it.
        let outcome =
            unsafe { libc::setsockopt(self.socket.as_raw_fd(), self.level(), option, request.as_ptr().cast(), length) };
        Ok(Errno::result(outcome).map(drop)?)
    }
}

/// The name and `fields`, padded to at least `length`.
fn request(name: &[u8; NAME], fields: &[u32], length: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = name.iter().copied().chain(fields.iter().flat_map(|word| word.to_ne_bytes())).collect();
    bytes.resize(length.max(bytes.len()), 0);
    bytes
}

/// An `ipt_replace`. It points to `counters`, where the kernel writes those of the old table's entries.
pub fn replace_request(name: &[u8; NAME], old: &Table, new: &Edit, counters: &mut [[u8; COUNTER]]) -> Vec<u8> {
    let sizes = [old.valid_hooks, new.kept.len() as u32, new.bytes.len() as u32];
    let mut bytes = request(name, &[&sizes[..], &new.hooks, &[counters.len() as u32]].concat(), 0);
    bytes.extend(counters.as_mut_ptr().expose_provenance().to_ne_bytes());
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes.extend(&new.bytes);
    bytes
}

/// An `xt_counters_info`, which gives the entries that stay their old counts.
pub fn counters_request(name: &[u8; NAME], new: &Edit, old_counters: &[[u8; COUNTER]]) -> Vec<u8> {
    let mut bytes = request(name, &[new.kept.len() as u32], SHORT_HEADER);
    bytes.extend(new.kept.iter().flat_map(|&index| old_counters[index]));
    bytes
}
