//! Walks a table of leases in place. A system call for each bucket would take a hundred times as long.

use std::{net::IpAddr, num::NonZeroUsize, os::fd::AsFd};

use aya::maps::MapData;
use berth_ebpf_types::{Lease, V4};
use berth_proto::net::from_bytes;
use ipnet::IpNet;
use nix::{
    errno::Errno,
    sys::mman::{MapFlags, ProtFlags, mmap, munmap},
};

/// Ends those of the map's `count` leases that have an address in one of the ranges.
pub fn revoke<const N: usize>(map: &MapData, count: usize, ranges: &[IpNet], now: u64) -> nix::Result<()> {
    let ranges = IpNet::aggregate(&ranges.iter().copied().filter(|it| it.addr().is_ipv4() == (N == V4)).collect());
    if ranges.is_empty() {
        return Ok(());
    }
    let len = NonZeroUsize::new(count * size_of::<Lease<N>>()).ok_or(Errno::EINVAL)?;
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel picks the address, and refuses a length beyond the map's.
    let table = unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, map.fd().as_fd(), 0) }?;
    for at in 0..count {
        // SAFETY: in bounds, and any bytes make a lease. The programs write here too, so the accesses are volatile.
        // At worst a race ends a lease that has just been stored.
        unsafe {
            let lease = table.cast::<Lease<N>>().as_ptr().add(at);
            if (&raw const (*lease).expires).read_volatile() > now && concerns(&lease.read_volatile(), &ranges) {
                (&raw mut (*lease).expires).write_volatile(0);
            }
        }
    }
    // SAFETY: nothing refers to the mapping any more. It would count as the agent's memory.
    unsafe { munmap(table, len.get()) }
}

/// `ranges` are in order, and apart.
fn concerns<const N: usize>(lease: &Lease<N>, ranges: &[IpNet]) -> bool {
    let words = [lease.key.addresses, lease.to.addresses].map(|pair| pair.map(u64::to_ne_bytes));
    let is_within = |address: IpAddr| {
        ranges.get(ranges.partition_point(|it| it.broadcast() < address)).is_some_and(|it| it.contains(&address))
    };
    words.as_flattened().as_flattened().chunks(4 * N).filter_map(from_bytes).any(is_within)
}

#[cfg(test)]
mod tests {
    use berth_ebpf_types::Tuple;

    use super::*;

    #[test]
    fn each_of_a_leases_four_addresses_counts_and_no_other() {
        let tuple = |bytes| Tuple { addresses: [u64::from_ne_bytes(bytes)], ports: 0, device: 0 };
        let (key, to) = (tuple([10, 0, 0, 1, 10, 0, 0, 3]), tuple([10, 0, 0, 5, 10, 0, 0, 7]));
        let lease = Lease { key, to, macs: [0; 3], max_len: 0, class: 0, expires: 1, priority: 0, seal: 0 };
        for last in 0..9 {
            let ranges = ["9.0.0.0/8", &format!("10.0.0.{last}/32"), "10.1.0.0/16"].map(|it| it.parse().unwrap());
            assert_eq!(concerns(&lease, &ranges), last % 2 == 1, "{last}");
        }
    }
}
