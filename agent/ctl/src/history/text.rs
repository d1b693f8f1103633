//! An answer for people.

use std::net::SocketAddr;

use berth_proto::history::{Answer, Endpoint, Entry, Gap, Identity, Records, Window};
use jiff::{Timestamp, tz::TimeZone};

use crate::table::{Tone, table};

const GAPS_SHOWN: usize = 5;

fn time(time: Timestamp, zone: &TimeZone) -> String {
    let time = time.to_zoned(zone.clone());
    let form = if time.offset().is_zero() { "%FT%T%.3fZ" } else { "%FT%T%.3f%:z" };
    time.strftime(form).to_string()
}

/// Shows how `--at` was read.
pub fn time_asked(window: Window, zone: &TimeZone) -> String {
    match window {
        _ if window == Window::ALWAYS => String::new(),
        Window { from, until } if from == until => format!("At {}:\n", time(from, zone)),
        Window { from, until } => format!("From {} to {}:\n", time(from, zone), time(until, zone)),
    }
}

/// The columns that both tables have.
fn cells(entry: &Entry, zone: &TimeZone) -> [String; 6] {
    let Identity { pod, uid, owner, container_id, node } = &entry.identity;
    let who = pod.clone().or(container_id.as_ref().map(|id| format!("container {id}")));
    let from = format!("{}{}", if entry.began_earlier { "before " } else { "" }, time(entry.from, zone));
    let until =
        entry.until.map(|until| format!("{}{}", if entry.ended_later { "after " } else { "" }, time(until, zone)));
    let [uid, owner, node] = [uid, owner, node].map(|it| it.clone().unwrap_or("-".into()));
    [who.unwrap_or("unknown".into()), from, until.unwrap_or("now".into()), node, owner, uid]
}

pub fn entries(Answer { entries, gaps }: &Answer, about: Endpoint, zone: &TimeZone) -> String {
    let own = entries.iter().filter(|it| it.translation.is_none()).map(|it| cells(it, zone));
    let translated = entries.iter().filter_map(|entry| {
        let (it, [pod, from, until, node, owner, uid]) = (entry.translation.as_ref()?, cells(entry, zone));
        let seen_as = format!("{}/{}", SocketAddr::new(entry.address, it.port), it.protocol);
        Some([pod, it.source.to_string(), seen_as, it.destination.to_string(), from, until, node, owner, uid])
    });
    let tables = [
        table(["POD", "FROM", "UNTIL", "NODE", "OWNER", "UID"], own),
        table(["POD", "SOURCE", "SEEN AS", "DESTINATION", "FROM", "UNTIL", "NODE", "OWNER", "UID"], translated),
    ];
    let mut text = tables.into_iter().flatten().collect::<Vec<_>>().join("\n");
    if entries.is_empty() {
        let but = if gaps.is_empty() { "" } else { ", but the records are incomplete" };
        text += &format!("No record of {about} matches{but}.\n");
    }
    if entries.iter().any(|it| it.identity == Identity::default()) {
        text += "The pod is unknown where no record shows a pod with the SOURCE address at that time. \
            `kubectl berth history` also looks for it on other nodes.\n";
    }
    text
}

/// A line for each of the latest gaps.
pub fn gaps(gaps: &[Gap], zone: &TimeZone) -> Vec<String> {
    let left_out = gaps.len().saturating_sub(GAPS_SHOWN);
    let more =
        (left_out > 0).then(|| format!("{left_out} more gaps are not shown; see -o json --with-gaps, or give --at."));
    more.into_iter()
        .chain(gaps[left_out..].iter().map(|gap| describe(gap, zone)))
        .map(|it| Tone::Warning.paint(&it))
        .collect()
}

fn describe(Gap { node, records, from, until, pod_before, pod_after }: &Gap, zone: &TimeZone) -> String {
    let (what, why) = match records {
        Records::Addresses => ("address history", "the agent was away, or could not write"),
        Records::Flows => ("flow log", "the agent was away, ran without --flow-log translated, or lost events"),
    };
    let mut text = match (from.map(|it| time(it, zone)), until.map(|it| time(it, zone))) {
        (None, None) if *records == Records::Flows => {
            format!("{node} has no flow log; to trace masqueraded ports, run its agent with --flow-log translated.")
        }
        (None, None) => format!("{node} gave no {what}."),
        (None, Some(until)) => format!("{node} has no {what} before {until}."),
        (Some(from), None) => format!("{node} has a gap in its {what} since {from}: {why}."),
        (Some(from), Some(until)) => format!("{node} has a gap in its {what} from {from} to {until}: {why}."),
    };
    text.extend(pod_before.as_ref().map(|pod| format!(" {pod} had the address when the records stop.")));
    text.extend(pod_after.as_ref().map(|pod| format!(" {pod} had the address when the records start.")));
    text
}
