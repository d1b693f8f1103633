//! What the kernel's counters say of the way out: conntrack's room, NAT's ports, and the policy's fixed addresses. Pure.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use berth_proto::notice::{Notice, Topic};

/// The shares of conntrack's table, in percent, from which it is a warning and a fault.
const CONNTRACK_LIMITS: (u64, u64) = (80, 95);
/// Between two readings. Two packets that race can cause one such failure with ports to spare.
const MANY_FAILURES: u64 = 10;
/// How long those count. Senders try again sooner than this.
const MEMORY: Duration = Duration::from_secs(60);
/// How many connections in a row must get no reply: before any has had one, and afterwards.
const UNANSWERED: (u64, u64) = (3, 20);

pub struct Reading {
    /// Its entries and its limit.
    pub conntrack: Option<(u64, u64)>,
    pub nat_failures: u64,
    pub fixed: Vec<FixedAddress>,
}

/// One of `snatAddresses`.
pub struct FixedAddress {
    pub address: IpAddr,
    pub is_on_a_device: bool,
    pub connections: u64,
    pub replies: u64,
}

#[derive(Clone, Copy, Default)]
struct History {
    connections: u64,
    replies: u64,
    /// The connections at the last reading that showed a new reply.
    answered: u64,
}

#[derive(Default)]
pub struct EgressHealth {
    nat_failures: Option<u64>,
    exhausted_at: Option<Instant>,
    fixed: BTreeMap<IpAddr, History>,
}

pub fn conntrack_notice(count: u64, max: u64) -> Option<Notice> {
    let (share, (warning, fault)) = ((count * 100).checked_div(max)?, CONNTRACK_LIMITS);
    let cause =
        format!("conntrack holds {count} of {max} entries ({share}%), and drops new connections once it is full");
    let cure = format!(
        "run `sysctl -w net.netfilter.nf_conntrack_max={}`, and raise kube-proxy's conntrack.maxPerCore, which sets it",
        max.max(count) * 2
    );
    (share >= warning).then(|| Notice::with_cure(cause, cure).fault_if(share >= fault))
}

impl EgressHealth {
    /// Returns the NAT failures since the last reading, and all notices.
    pub fn observe(&mut self, reading: &Reading, now: Instant) -> (u64, [(Topic, Vec<Notice>); 3]) {
        let failures =
            self.nat_failures.replace(reading.nat_failures).map_or(0, |it| reading.nat_failures.saturating_sub(it));
        if failures >= MANY_FAILURES {
            self.exhausted_at = Some(now);
        }
        let ports = self.exhausted_at.filter(|at| now < *at + MEMORY).map(|_| {
            let cure = "widen --to-ports, give an EgressPolicy more addresses, or open fewer connections to one address and port";
            Notice::with_cure("masquerade has run out of ports, and new connections are dropped", cure).fault()
        });
        // In whole percent, so that the text does not change with every connection.
        let conntrack =
            reading.conntrack.and_then(|(count, max)| conntrack_notice(count - count % (max / 100).max(1), max));
        let known = std::mem::take(&mut self.fixed);
        let fixed = reading.fixed.iter().filter_map(|it| self.judge(it, known.get(&it.address).copied())).collect();
        let notices =
            [(Topic::Ports, ports), (Topic::Conntrack, conntrack)].map(|(topic, it)| (topic, Vec::from_iter(it)));
        let [ports, conntrack] = notices;
        (failures, [ports, conntrack, (Topic::SnatAddress, fixed)])
    }

    fn judge(&mut self, fixed: &FixedAddress, last: Option<History>) -> Option<Notice> {
        let &FixedAddress { address, is_on_a_device, connections, replies } = fixed;
        // The counters start again when their rules are written anew.
        let last = last.filter(|it| it.connections <= connections && it.replies <= replies).unwrap_or_default();
        let answered = if replies > last.replies { connections } else { last.answered };
        self.fixed.insert(address, History { connections, replies, answered });
        // By the earlier count, so that those connections have had time for a reply.
        let is_dead =
            last.connections.saturating_sub(answered) >= if replies == 0 { UNANSWERED.0 } else { UNANSWERED.1 };
        let cause = match (is_dead, is_on_a_device) {
            (true, _) => format!("pods' connections leave as {address}, from snatAddresses, and no reply comes back"),
            (false, false) if replies == 0 => {
                format!("{address}, in snatAddresses, is on no device of this node, and no packet has come to it yet")
            }
            _ => return None,
        };
        Some(
            Notice::with_cure(cause, "route that address to this node, or take it out of snatAddresses")
                .fault_if(is_dead),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each reading of connections and replies, whether there is a notice and whether that is a fault.
    fn verdicts<const N: usize>(is_on_a_device: bool, counts: [(u64, u64); N]) -> [Option<bool>; N] {
        let (mut health, address) = (EgressHealth::default(), "192.0.2.50".parse().unwrap());
        counts.map(|(connections, replies)| {
            let fixed = vec![FixedAddress { address, is_on_a_device, connections, replies }];
            let (_, [.., (_, notices)]) =
                health.observe(&Reading { conntrack: None, nat_failures: 0, fixed }, Instant::now());
            notices.first().map(|notice| notice.is_fault)
        })
    }

    #[test]
    fn a_fixed_address_is_a_fault_only_while_connections_get_no_reply() {
        assert_eq!(verdicts(false, [(0, 0), (5, 0), (5, 0), (6, 1)]), [Some(false), Some(false), Some(true), None]);
        assert_eq!(
            verdicts(true, [(0, 0), (9, 9), (15, 9), (40, 9), (40, 9), (0, 0)]),
            [None, None, None, None, Some(true), None]
        );
    }

    #[test]
    fn only_many_new_failures_are_an_exhaustion_and_it_passes() {
        let (mut health, start) = (EgressHealth::default(), Instant::now());
        let seen = [(0, 500), (2, 502), (4, 900), (50, 900), (70, 900)].map(|(seconds, nat_failures)| {
            let reading = Reading { conntrack: None, nat_failures, fixed: Vec::new() };
            let (new, [(_, ports), ..]) = health.observe(&reading, start + Duration::from_secs(seconds));
            (new, ports.len())
        });
        assert_eq!(seen, [(0, 0), (2, 0), (398, 1), (0, 1), (0, 0)]);
    }
}
