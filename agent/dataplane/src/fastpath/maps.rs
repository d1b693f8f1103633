//! The agent's side of the maps.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, IterableMap, Map, MapData, MapError, PerCpuArray, PerCpuHashMap, PerCpuValues},
};
use berth_ebpf_types::{self as types, Bucket, FAST, Lease, Notes, RECEIVED, SENT, STACK, Tuple, V4, V6};
use berth_proto::{
    explain::{self, Flow},
    status::{Counts, Traffic},
};
use ipnet::IpNet;
use nix::time::{ClockId, clock_gettime};

use super::sweep;

/// A bucket of leases, wrapped so that aya can copy it out of a map.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct MapBucket<const N: usize>(Bucket<N>);

// SAFETY: a lease is `repr(C)` integers with no padding, so any bytes make one.
unsafe impl<const N: usize> aya::Pod for MapBucket<N> {}

pub struct Maps(Mutex<Inner>);

struct Inner {
    epoch: Array<MapData, u64>,
    resets: PerCpuArray<MapData, u64>,
    drops: PerCpuArray<MapData, u64>,
    traffic: PerCpuHashMap<MapData, u32, types::Traffic>,
    leases: (Array<MapData, MapBucket<V4>>, Array<MapData, MapBucket<V6>>),
    cpus: usize,
}

impl Maps {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        fn take<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T> {
            Ok(ebpf.take_map(name).with_context(|| format!("the eBPF object lacks {name}"))?.try_into()?)
        }
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        let (epoch, resets, traffic) = (take(ebpf, "EPOCH")?, take(ebpf, "RESETS")?, take(ebpf, "TRAFFIC")?);
        let leases = (take(ebpf, "LEASES4")?, take(ebpf, "LEASES6")?);
        let maps = Self(Mutex::new(Inner { epoch, resets, drops: take(ebpf, "DROPS")?, traffic, leases, cpus }));
        maps.revoke_leases();
        Ok(maps)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends each flow's next packet through the stack.
    pub fn revoke_leases(&self) {
        // Random, as the epoch also keys the table's hash against senders who choose their ports.
        if let Err(error) = self.lock().epoch.set(0, RandomState::new().hash_one(0), 0) {
            tracing::warn!("cannot revoke the fast path's leases, which will run out instead: {error}");
        }
    }

    /// Ends the leases that have one of these addresses at either end, before or after translation.
    pub fn revoke_leases_within(&self, ranges: &[IpNet]) {
        let inner = self.lock();
        let (v4, v6) = &inner.leases;
        let outcome = coarse_now().and_then(|now| {
            sweep::revoke::<V4>(v4.map(), capacity(v4), ranges, now)?;
            sweep::revoke::<V6>(v6.map(), capacity(v6), ranges, now)
        });
        if let Err(error) = outcome {
            tracing::warn!("cannot revoke the leases of freed addresses, which will run out instead: {error}");
        }
    }

    /// Whether the flow's packets that arrive on `device` have a live lease.
    pub fn is_leased(&self, flow: &Flow, device: u32) -> bool {
        let device = match flow.protocol {
            explain::TCP => device,
            explain::UDP => device | types::UDP,
            _ => return false,
        };
        let ([a, b], [c, d]) = (flow.from.port().to_be_bytes(), flow.to.port().to_be_bytes());
        let ports = u32::from_ne_bytes([a, b, c, d]);
        let inner = self.lock();
        match (flow.from.ip(), flow.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => inner.has_lease(
                &inner.leases.0,
                &Tuple { addresses: words(&[from.octets(), to.octets()].concat()), ports, device },
            ),
            (IpAddr::V6(from), IpAddr::V6(to)) => inner.has_lease(
                &inner.leases.1,
                &Tuple { addresses: words(&[from.octets(), to.octets()].concat()), ports, device },
            ),
            _ => false,
        }
    }

    /// How many RSTs the programs have seen.
    pub fn resets(&self) -> u64 {
        self.lock().resets.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum())
    }

    /// How many packets the programs dropped because they could not finish rewriting them.
    pub fn drops(&self) -> u64 {
        self.lock().drops.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum())
    }

    /// Keeps the counts of a pod that is counted already.
    pub fn start_counting(&self, ifindex: u32) -> Result<()> {
        let mut inner = self.lock();
        if inner.traffic.get(&ifindex, 0).is_err() {
            let zeros = PerCpuValues::try_from(vec![types::Traffic::default(); inner.cpus])?;
            inner.traffic.insert(ifindex, zeros, 0)?;
        }
        Ok(())
    }

    pub fn stop_counting(&self, ifindex: u32) {
        _ = self.lock().traffic.remove(&ifindex);
    }

    pub fn counted(&self) -> Vec<u32> {
        self.lock().traffic.keys().flatten().collect()
    }

    pub fn traffic(&self, ifindex: u32) -> Option<Traffic> {
        let per_cpu = self.lock().traffic.get(&ifindex, 0).ok()?;
        let counts = |direction: usize| {
            let sum = |path: usize, unit: usize| per_cpu.iter().map(|cpu| cpu[direction][path][unit]).sum();
            Counts {
                fast_packets: sum(FAST, 0),
                fast_bytes: sum(FAST, 1),
                stack_packets: sum(STACK, 0),
                stack_bytes: sum(STACK, 1),
            }
        };
        Some(Traffic { sent: counts(SENT), received: counts(RECEIVED) })
    }

    /// The size of the maps' values with this many pods.
    pub fn bytes(&self, pods: usize) -> u64 {
        let inner = self.lock();
        let leases =
            capacity(&inner.leases.0) * size_of::<Lease<V4>>() + capacity(&inner.leases.1) * size_of::<Lease<V6>>();
        let wrappers = types::WRAPPERS as usize * size_of::<types::Wrapper>();
        let per_cpu = notes_size::<V4>() + notes_size::<V6>() + pods * size_of::<types::Traffic>();
        (leases + wrappers + inner.cpus * per_cpu) as u64
    }
}

impl Inner {
    fn has_lease<const N: usize>(&self, leases: &Array<MapData, MapBucket<N>>, key: &Tuple<N>) -> bool {
        let (Ok(epoch), Ok(now)) = (self.epoch.get(&0, 0), coarse_now()) else {
            return false;
        };
        let is_live = |lease: &Lease<N>| {
            lease.key.device == key.device
                && lease.key.same_flow(key)
                && now < lease.expires
                && lease.seal == lease.sealed(epoch)
        };
        leases.get(&(key.bucket(epoch) & (leases.len() - 1)), 0).is_ok_and(|bucket| bucket.0.iter().any(is_live))
    }
}

/// The time as the programs read it, in nanoseconds.
fn coarse_now() -> nix::Result<u64> {
    Ok(std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?).as_nanos() as u64)
}

/// How many leases the table has room for.
fn capacity<const N: usize>(table: &Array<MapData, MapBucket<N>>) -> usize {
    table.len() as usize * size_of::<Bucket<N>>() / size_of::<Lease<N>>()
}

fn notes_size<const N: usize>() -> usize {
    size_of::<Notes<N>>() + size_of::<types::Wrapping<N>>() + size_of::<types::Arrivals<N>>()
}

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]))
}
