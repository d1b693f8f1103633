//! Has the conntrack entries of free addresses deleted, since they would swallow the next user's packets.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;

use super::messages::Wait;
use crate::state::{
    context::{Context, Signal, Timer},
    effect::Effect,
};

/// Each flush walks the whole conntrack table, so it waits for more DELs unless an ADD needs it.
const FLUSH_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Flushes {
    pending: Vec<IpNet>,
    /// Empty unless a flush is running.
    running: Vec<IpNet>,
}

impl Flushes {
    pub fn add(&mut self, range: IpNet, cx: &mut Context) {
        self.pending.push(range);
        cx.after(FLUSH_DELAY, Timer::Flush);
    }

    /// Returns whether any of the addresses has yet to be flushed, and if so starts on that.
    pub fn hasten(&mut self, addresses: &[IpAddr], cx: &mut Context) -> bool {
        let mut ranges = self.pending.iter().chain(&self.running);
        let is_stale = ranges.any(|range| addresses.iter().any(|address| range.contains(address)));
        if is_stale {
            self.start(cx);
        }
        is_stale
    }

    pub fn start(&mut self, cx: &mut Context) {
        if self.pending.is_empty() || !self.running.is_empty() {
            return;
        }
        self.running = IpNet::aggregate(&std::mem::take(&mut self.pending));
        let in_use = cx.ledger.taken().filter(|it| self.running.iter().any(|range| range.contains(it))).collect();
        cx.emit(Effect::Flush { ranges: self.running.clone(), in_use });
    }

    pub fn finish(&mut self, cx: &mut Context) {
        self.running.clear();
        cx.signal(Signal::Wake(Wait::Flush));
        if !self.pending.is_empty() {
            cx.after(FLUSH_DELAY, Timer::Flush);
        }
    }
}
