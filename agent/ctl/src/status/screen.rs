//! Fits the status on one screen, faults first.

use berth_proto::{
    clip,
    condition::{ALLOCATED, Condition, PROGRAMMED},
    findings::Severity,
    list,
    status::{AttachmentStatus, BlockStatus, Event, Status},
    verdict::Verdict,
};
use jiff::Timestamp;

use super::filter::Filter;
use crate::table::{Cell, Tone, shorten, table_within};

/// A blank line and a header.
const HEAD: usize = 2;
const EVENTS_SHOWN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub rows: usize,
    pub columns: usize,
}

impl Size {
    pub const USUAL: Self = Self { rows: 24, columns: 100 };
    pub const ENDLESS: Self = Self { rows: usize::MAX, columns: usize::MAX };
}

pub fn render(status: &Status, filter: &Filter, size: Size, now: Timestamp) -> String {
    let (width, is_endless) = (size.columns.max(40), size == Size::ENDLESS);
    let mut pods: Vec<_> = status.attachments.iter().filter(|it| filter.keeps(it)).collect();
    pods.sort_by_key(|it| (it.fault().is_none(), &it.pod));
    let events: Vec<_> = status.events.iter().rev().filter(|it| filter.keeps_event(it)).collect();
    let faults = faults(status, &pods);

    // What is left beside the two summary lines, the conditions and the shell's prompt. Faults take what they
    // need of it, short of two blocks and three pods.
    let mut room = size.rows.max(21) - (3 + HEAD + status.conditions.0.len()).min(21);
    let least = |rows: usize, cap: usize| if rows == 0 { 0 } else { HEAD + rows.min(cap) };
    let (least_blocks, least_pods) = (least(status.blocks.len(), 2), least(pods.len().max(filter.is_set().into()), 3));
    room = room.saturating_sub(least_blocks + least_pods);
    let mut take = |wanted: usize, share: usize| {
        let taken = wanted.min(room / share);
        room -= taken;
        taken
    };
    let fault_lines = take(faults.iter().map(|(_, text)| wrap(text, width).len()).sum(), 1);
    let faulty = pods.iter().filter(|it| it.fault().is_some()).count();
    let first_pods = 3 + take(if filter.is_set() { pods.len() } else { faulty + 1 }.saturating_sub(3), 1);
    let block_lines = 2 + take(status.blocks.len().saturating_sub(2), 4);
    let event_lines = take(least(events.len(), if is_endless { usize::MAX } else { EVENTS_SHOWN }), 2);
    let pod_lines = first_pods + room.min(pods.len()) + if event_lines > HEAD { 0 } else { event_lines };

    let none = format!("No pod of {} matches.\n", status.attachments.len());
    let sections = [
        Some(headline(status, width) + &fault_list(&faults, fault_lines, width)),
        conditions(&status.conditions.0, width, now),
        blocks(&status.blocks, block_lines, width),
        attachments(&pods, pod_lines, width).or(filter.is_set().then_some(none)),
        recent(&events[..event_lines.saturating_sub(HEAD)], width, now),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn is_fault(condition: &Condition) -> bool {
    condition.severity().is_some()
}

fn line(tone: Tone, text: &str, width: usize) -> String {
    tone.paint(&shorten(text, width)) + "\n"
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn headline(status: &Status, width: usize) -> String {
    let Status { node, version, policy, peers, attachments, .. } = status;
    let faulty = attachments.iter().filter(|it| it.fault().is_some()).count();
    let Verdict { severity, summary: verdict } = Verdict::of(status);
    let tone = Tone::of(severity);
    let mut pods = counted(attachments.len(), "pod");
    if faulty > 0 {
        pods += &format!(" ({faulty} faulty)");
    }
    let mut facts = vec![format!("berth {version}")];
    if !policy.source.is_empty() {
        let source = format!("{} {}", policy.source, policy.version);
        facts.push(format!("policy: {} from {}", counted(policy.ranges, "range"), source.trim_end()));
    }
    if let Some(policy) = status.network_policy.as_ref().filter(|it| it.policies > 0) {
        let selected = attachments.iter().filter(|it| it.network_policy.is_some()).count();
        facts.push(format!("network policies: {}, for {} here", policy.policies, counted(selected, "pod")));
    }
    if peers.direct + peers.tunnelled > 0 {
        facts.push(format!("peers: {} direct, {} tunnelled", peers.direct, peers.tunnelled));
    }
    facts.extend(status.advertised.map(|count| format!("berth.dev/ip: {count}")));
    if !status.repairs.is_empty() {
        facts.push(format!("repairs: {}", list(status.repairs.iter().map(|(kind, count)| format!("{kind} {count}")))));
    }
    let place = if node.is_empty() { "this node" } else { node };
    line(tone, &format!("{verdict}: {pods} on {place}"), width) + &line(Tone::Faint, &facts.join("; "), width)
}

/// The node's faults, its pods' and then the warnings, in full, since each ends with its cure.
fn faults(status: &Status, pods: &[&AttachmentStatus]) -> Vec<(Tone, String)> {
    let tell = |whose: &str, it: &Condition| format!("{whose} ({}): {}", it.reason, it.message);
    let failing = || status.conditions.0.iter().filter(|it| is_fault(it));
    let of_pods = pods.iter().filter_map(|pod| {
        let fault = pod.fault()?;
        let is_told = failing().any(|it| it.message.contains(&name(pod)) && it.message.ends_with(&fault.message));
        (!is_told).then(|| (Tone::Bad, format!("! {}", tell(&name(pod), fault))))
    });
    let of_node = |severity: Severity| {
        let mark = move |text: String| {
            (Tone::of(Some(severity)), format!("{} {text}", if severity == Severity::Fault { '!' } else { '*' }))
        };
        let conditions = failing().filter(move |it| it.severity() == Some(severity));
        let notices = status.notices.iter().chain(&status.policy.warnings);
        let notices = notices.filter(move |it| Severity::fault_if(status.faults.contains(it)) == severity).cloned();
        conditions.map(|it| tell(&it.kind, it)).chain(notices).map(mark)
    };
    of_node(Severity::Fault).chain(of_pods).chain(of_node(Severity::Warning)).collect()
}

/// Earlier faults get their whole text first, while that leaves a line for the next or for saying that there are more.
fn fault_list(faults: &[(Tone, String)], mut lines: usize, width: usize) -> String {
    let mut text = String::new();
    for (at, (tone, fault)) in faults.iter().enumerate() {
        let later = faults.len() - at - 1;
        let share = lines.saturating_sub(later.min(lines / 2).max(later.min(1)));
        if share == 0 {
            let more = format!("… and {} more faults and notices; --all shows them", later + 1);
            text.extend((lines > 0).then(|| line(Tone::Warning, &more, width)));
            break;
        }
        let mut wrapped = wrap(fault, width);
        if wrapped.len() > share {
            let rest = wrapped.split_off(share - 1).iter().map(|it| it.trim_start()).collect::<Vec<_>>().join(" ");
            wrapped.push(if share == 1 { rest } else { format!("  {rest}") });
        }
        lines -= wrapped.len();
        text.extend(wrapped.iter().map(|it| line(*tone, it, width)));
    }
    text
}

/// Breaks at spaces, and indents the later lines.
fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(last) if last.chars().count() + word.chars().count() < width => *last += &format!(" {word}"),
            Some(_) => lines.push(format!("  {word}")),
            None => lines.push(word.into()),
        }
    }
    lines
}

fn age(then: Timestamp, now: Timestamp) -> String {
    match now.duration_since(then).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

fn truth(condition: Option<&Condition>) -> Cell {
    match condition {
        Some(it) if it.holds() => Tone::Good.cell("True"),
        Some(it) => if is_fault(it) { Tone::Bad } else { Tone::Faint }.cell("False"),
        None => Tone::Faint.cell("Unknown"),
    }
}

fn conditions(conditions: &[Condition], width: usize, now: Timestamp) -> Option<String> {
    let row = |it: &Condition| {
        let message = if is_fault(it) { Tone::Faint.cell("see above") } else { (&it.message).into() };
        [(&it.kind).into(), truth(Some(it)), (&it.reason).into(), age(it.last_transition_time, now).into(), message]
    };
    table_within(width, 4, ["CONDITION", "STATUS", "REASON", "FOR", "MESSAGE"], conditions.iter().map(row))
}

/// The items that fit in `lines`, and the rest, which then have the last line.
fn split<T>(items: &[T], lines: usize) -> (&[T], &[T]) {
    items.split_at(if items.len() <= lines { items.len() } else { lines - 1 })
}

fn blocks(blocks: &[BlockStatus], lines: usize, width: usize) -> Option<String> {
    let row = |it: &BlockStatus| {
        let state = if it.draining {
            "draining"
        } else if it.used == it.capacity {
            "full"
        } else {
            ""
        };
        [it.cidr.to_string().into(), (&it.used).into(), (&it.capacity).into(), Tone::Warning.cell(state)]
    };
    let (shown, rest) = split(blocks, lines);
    let mut text = table_within(width, 0, ["BLOCK", "USED", "CAPACITY", ""], shown.iter().map(row))?;
    if !rest.is_empty() {
        let sum = |is_v4: bool, count: fn(&BlockStatus) -> &str| {
            let of_family = blocks.iter().filter(|it| it.cidr.addr().is_ipv4() == is_v4);
            of_family.flat_map(|it| count(it).parse()).fold(0, u128::saturating_add)
        };
        let uses = [(true, "IPv4"), (false, "IPv6")].into_iter().filter_map(|(is_v4, family)| {
            let (used, capacity) = (sum(is_v4, |it| &it.used), sum(is_v4, |it| &it.capacity));
            (capacity > 0).then(|| format!("{used} of {capacity} {family}"))
        });
        text += &line(Tone::Faint, &format!("… and {} more blocks; in all {}", rest.len(), list(uses)), width);
    }
    Some(text)
}

fn name(it: &AttachmentStatus) -> String {
    if it.pod.is_empty() { clip(&it.key.container_id, 20).into() } else { it.pod.clone() }
}

fn attachments(pods: &[&AttachmentStatus], lines: usize, width: usize) -> Option<String> {
    let row = |it: &&AttachmentStatus| {
        let [allocated, programmed] = [ALLOCATED, PROGRAMMED].map(|kind| truth(it.conditions.get(kind)));
        let ways = it.traffic.iter().flat_map(|traffic| [traffic.sent, traffic.received]);
        let (fast, all) = ways.fold((0, 0), |(fast, all), way| {
            (fast + u128::from(way.fast_packets), all + u128::from(way.fast_packets) + u128::from(way.stack_packets))
        });
        let fast = (fast * 100).checked_div(all).map_or_else(|| format!("{:?}", it.fast_path), |it| format!("{it}%"));
        [name(it).into(), (&it.key.ifname).into(), list(&it.addresses).into(), allocated, programmed, fast.into()]
    };
    let (shown, rest) = split(pods, lines);
    let header = ["POD", "IFACE", "ADDRESSES", "ALLOCATED", "PROGRAMMED", "FAST PATH"];
    let mut text = table_within(width, 0, header, shown.iter().map(row))?;
    if !rest.is_empty() {
        let faulty = rest.iter().filter(|it| it.fault().is_some()).count();
        let more = format!("… and {} more pods, {faulty} of them faulty; filter them, or give --all", rest.len());
        text += &line(Tone::Faint, &more, width);
    }
    Some(text)
}

fn recent(events: &[&Event], width: usize, now: Timestamp) -> Option<String> {
    let row = |it: &&Event| {
        let message = if it.pod.is_empty() { it.message.clone() } else { format!("{}: {}", it.pod, it.message) };
        [it.reason.clone(), age(it.time, now), message]
    };
    table_within(width, 2, ["EVENT", "AGE", "MESSAGE"], events.iter().map(row))
}

#[cfg(test)]
mod tests;
