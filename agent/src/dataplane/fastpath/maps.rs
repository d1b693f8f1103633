//! The agent's side of the maps.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, Map, MapData, MapError, PerCpuArray, PerCpuHashMap, PerCpuValues},
};
use berth_ebpf_types::{self as types, FAST, Lease, Notes, RECEIVED, SENT, STACK, V4, V6};

use crate::model::status::{Counts, Traffic};

pub struct Maps(Mutex<Inner>);

struct Inner {
    epoch: Array<MapData, u64>,
    resets: PerCpuArray<MapData, u64>,
    traffic: PerCpuHashMap<MapData, u32, types::Traffic>,
    flows: u32,
    cpus: usize,
}

impl Maps {
    pub(super) fn take(ebpf: &mut Ebpf, flows: u32) -> Result<Self> {
        fn take<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T> {
            Ok(ebpf.take_map(name).with_context(|| format!("the eBPF object lacks {name}"))?.try_into()?)
        }
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        let (epoch, resets, traffic) = (take(ebpf, "EPOCH")?, take(ebpf, "RESETS")?, take(ebpf, "TRAFFIC")?);
        let maps = Self(Mutex::new(Inner { epoch, resets, traffic, flows, cpus }));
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

    /// How many RSTs the programs have seen.
    pub fn resets(&self) -> u64 {
        self.lock().resets.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum())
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
        let leases = inner.flows as usize * (size_of::<Lease<V4>>() + size_of::<Lease<V6>>());
        let per_cpu = size_of::<Notes<V4>>() + size_of::<Notes<V6>>() + pods * size_of::<types::Traffic>();
        (leases + inner.cpus * per_cpu) as u64
    }
}
