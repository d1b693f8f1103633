//! `berth status`.

use std::io::Write;

use anyhow::{Context, Result};
use serde_json::Value;

pub(super) use super::table::table;
use super::{Output, location::Location};
use crate::model::{
    clip,
    condition::{ALLOCATED, Conditions, PROGRAMMED},
    list,
    status::Status,
    wire::Request,
};

const EVENTS_SHOWN: usize = 5;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    location: Location,

    /// The JSON is the document at /status.
    #[arg(short, long, default_value = "table")]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let document: Value = args.location.ask(&Request::Status)?;
    let text = match args.output {
        Output::Json => format!("{document:#}\n"),
        Output::Table => render(&serde_json::from_value(document).context("cannot understand the agent's status")?),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn render(status: &Status) -> String {
    let conditions = status.conditions.0.iter().map(|it| {
        [
            it.kind.clone(),
            format!("{:?}", it.status),
            it.reason.clone(),
            format!("{:.0}", it.last_transition_time),
            it.message.clone(),
        ]
    });
    let blocks = status.blocks.iter().map(|block| [block.cidr.to_string(), block.used.clone(), block.capacity.clone()]);
    let brief = |conditions: &Conditions, kind| match conditions.get(kind) {
        Some(condition) if !condition.holds() => format!("False ({})", condition.reason),
        Some(_) => "True".into(),
        None => "Unknown".into(),
    };
    let attachments = status.attachments.iter().map(|it| {
        let fast = it.traffic.map(|it| {
            (it.sent.fast_packets + it.received.fast_packets, it.sent.stack_packets + it.received.stack_packets)
        });
        [
            if it.pod.is_empty() { clip(&it.key.container_id, 20).into() } else { it.pod.clone() },
            it.key.ifname.clone(),
            list(&it.addresses),
            brief(&it.conditions, ALLOCATED),
            brief(&it.conditions, PROGRAMMED),
            match fast.filter(|(fast, stack)| fast + stack > 0) {
                Some((fast, stack)) => format!("{}% of {} packets", fast * 100 / (fast + stack), fast + stack),
                None => format!("{:?}", it.fast_path),
            },
        ]
    });
    let (policy, peers) = (&status.policy, status.peers);
    let mut facts =
        vec![["policy".into(), format!("{} ranges from {} {}", policy.ranges, policy.source, policy.version)]];
    if peers.direct + peers.tunnelled > 0 {
        facts.push(["other nodes".into(), format!("{} direct, {} tunnelled", peers.direct, peers.tunnelled)]);
    }
    if !status.repairs.is_empty() {
        facts.push(["repairs".into(), list(status.repairs.iter().map(|(kind, count)| format!("{kind} {count}")))]);
    }
    let latest = status.events.iter().skip(status.events.len().saturating_sub(EVENTS_SHOWN));
    let events = latest.map(|it| [format!("{:.0}", it.time), it.reason.clone(), it.pod.clone(), it.message.clone()]);
    let sections = [
        table(["CONDITION", "STATUS", "REASON", "SINCE", "MESSAGE"], conditions),
        table(["BLOCK", "USED", "CAPACITY"], blocks),
        table(["POD", "INTERFACE", "ADDRESSES", "ALLOCATED", "PROGRAMMED", "FAST PATH"], attachments),
        table(["NODE", ""], facts.into_iter()),
        table(["NOTICE"], status.notices.iter().map(|notice| [notice.clone()])),
        table(["EVENT", "REASON", "POD", "MESSAGE"], events),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
