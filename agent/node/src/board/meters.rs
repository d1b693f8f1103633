//! Turns the kernel's counters, which come and go with pods and rules and outlive the agent, into counts that only rise.

use std::{
    collections::BTreeMap,
    sync::{MutexGuard, PoisonError},
};

use berth_dataplane::{drops, fastpath::Maps};
use berth_proto::{
    attachment::Hooking,
    status::{Dropped, Traffic},
};

use super::Board;
use crate::meters::{Meters, Tally};

/// It has a lock of its own, which no ADD takes.
#[derive(Default)]
pub struct Totals {
    traffic: Traffic,
    /// Each pod's last reading, by interface index.
    pods: BTreeMap<u32, Traffic>,
    dropped: BTreeMap<Dropped, u64>,
    earlier_fast_path_drops: u64,
    /// Each rule's last reading, by handle. None before the first.
    rules: Option<BTreeMap<u64, u64>>,
}

fn growth(now: u64, before: u64) -> u64 {
    now.checked_sub(before).unwrap_or(now)
}

impl Totals {
    /// Leaves out what an earlier agent has counted.
    pub fn start(&mut self, maps: &Maps) {
        self.read_pods(maps);
        (self.traffic, self.earlier_fast_path_drops) = (Traffic::default(), maps.drops());
    }

    fn read_pods(&mut self, maps: &Maps) {
        maps.counted().into_iter().for_each(|ifindex| self.read_pod(maps, ifindex));
    }

    fn read_pod(&mut self, maps: &Maps, ifindex: u32) {
        let Some(now) = maps.traffic(ifindex) else { return };
        let before = self.pods.insert(ifindex, now).unwrap_or_default();
        self.traffic = self.traffic.join(now.join(before, growth), u64::wrapping_add);
    }

    fn read_rules(&mut self) {
        // Without the right to read the table, `Programmed` says so.
        let Ok(counters) = drops::read() else { return };
        if let Some(before) = self.rules.replace(counters.iter().map(|it| (it.handle, it.packets)).collect()) {
            for counter in counters {
                let before = before.get(&counter.handle).copied().unwrap_or(0);
                *self.dropped.entry(counter.cause).or_default() += growth(counter.packets, before);
            }
        }
    }
}

impl Board {
    pub(super) fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count(&self, count: impl FnOnce(&mut Tally)) {
        count(&mut self.lock().tally);
    }

    /// Takes a pod's counters out of the kernel, and keeps its traffic in the totals.
    pub fn stop_counting(&self, ifindex: u32) {
        let Some(maps) = self.maps() else { return };
        let mut totals = self.totals();
        totals.read_pod(&maps, ifindex);
        maps.stop_counting(ifindex);
        totals.pods.remove(&ifindex);
    }

    /// Saves the rules' counts, before they are written anew. The first reading only marks the start.
    pub fn read_drops(&self) {
        self.totals().read_rules();
    }

    /// Makes a system call for each pod.
    pub fn meters(&self) -> Meters {
        let inner = self.lock();
        let rows = || inner.rows.values().map(|row| &row.status);
        let mut meters = Meters {
            status: inner.summary(),
            is_ready: inner.pending.is_empty(),
            attachments: inner.rows.len(),
            hooked: rows().filter(|it| it.fast_path == Hooking::Hooked).count(),
            faulty: rows().filter(|it| it.fault().is_some()).count(),
            tally: inner.tally.clone(),
            ..Meters::default()
        };
        let maps = inner.maps.clone();
        drop(inner);
        let mut totals = self.totals();
        if let Some(maps) = maps {
            totals.read_pods(&maps);
            let dropped = growth(maps.drops(), totals.earlier_fast_path_drops);
            totals.dropped.insert(Dropped::FastPathRewrite, dropped);
        }
        totals.read_rules();
        (meters.traffic, meters.dropped) = (totals.traffic, totals.dropped.clone());
        meters
    }
}
