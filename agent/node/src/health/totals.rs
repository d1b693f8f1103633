//! Turns the kernel's counters, which come and go with pods and rules and outlive the agent, into counts that only rise.

use std::collections::BTreeMap;

use berth_dataplane::{drops, fastpath::Maps};
use berth_proto::{
    egress::EgressDrop,
    network_policy::Direction,
    status::{Dropped, Traffic},
};

/// It has a lock of its own, which no ADD takes.
#[derive(Default)]
pub struct Totals {
    traffic: Traffic,
    /// Each pod's last reading, by interface index.
    pods: BTreeMap<u32, Traffic>,
    dropped: BTreeMap<Dropped, u64>,
    /// By direction.
    pub denied: [u64; 2],
    pub egress_dropped: BTreeMap<EgressDrop, u64>,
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

    /// The counts so far.
    pub fn read(&mut self, maps: Option<&Maps>) -> (Traffic, BTreeMap<Dropped, u64>) {
        if let Some(maps) = maps {
            self.read_pods(maps);
            self.dropped.insert(Dropped::FastPathRewrite, growth(maps.drops(), self.earlier_fast_path_drops));
        }
        self.read_rules();
        (self.traffic, self.dropped.clone())
    }

    /// Takes a pod's counters out of the kernel, and keeps its traffic in the totals.
    pub fn stop_counting(&mut self, maps: &Maps, ifindex: u32) {
        self.read_pod(maps, ifindex);
        maps.stop_counting(ifindex);
        self.pods.remove(&ifindex);
    }

    fn read_pods(&mut self, maps: &Maps) {
        maps.counted().into_iter().for_each(|ifindex| self.read_pod(maps, ifindex));
    }

    fn read_pod(&mut self, maps: &Maps, ifindex: u32) {
        let Some(now) = maps.traffic(ifindex) else { return };
        let before = self.pods.insert(ifindex, now).unwrap_or_default();
        self.traffic = self.traffic.join(now.join(before, growth), u64::wrapping_add);
    }

    pub fn read_rules(&mut self) {
        // Without the right to read the table, `Programmed` says so.
        let (Ok(counters), [Ok(ingress), Ok(egress)]) = (drops::read(), Direction::BOTH.map(drops::read_denied)) else {
            return;
        };
        let Ok(of_egress_policy) = drops::read_egress() else { return };
        let readings = counters.iter().map(|it| (it.handle, it.packets)).chain(ingress).chain(egress);
        let readings = readings.chain(of_egress_policy.iter().map(|it| (it.handle, it.packets))).collect();
        let Some(before) = self.rules.replace(readings) else { return };
        let grown = |(handle, packets)| growth(packets, before.get(&handle).copied().unwrap_or(0));
        for counter in counters {
            *self.dropped.entry(counter.cause).or_default() += grown((counter.handle, counter.packets));
        }
        for counter in of_egress_policy {
            *self.egress_dropped.entry(counter.cause).or_default() += grown((counter.handle, counter.packets));
        }
        self.denied.iter_mut().zip([ingress, egress]).for_each(|(total, reading)| *total += reading.map_or(0, grown));
    }
}
