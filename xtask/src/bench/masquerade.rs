//! Measures `--masquerade-only` against its targets, with real packets in namespaces.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_tests::lab::{Family, Node, PATIENCE, Protocol};
use berth_tests::masquerade::{Mode, Site, add_foreign_ranges};

use super::cpu::Meter;
use super::report::Spread;
use crate::shell::{is_rerun, say};
use crate::suites;

const LONG_LIST: u32 = 10_000;
const FOREIGN_RANGES: u32 = 300_000;
const SAMPLES: usize = 9;
const PAIRS: usize = 61;
const CONNECTIONS: u32 = 300;
/// What ip-masq-agent v2.12 holds resident when idle.
const OLD_AGENT_MIB: f64 = 11.3;

struct Figure {
    what: &'static str,
    unit: &'static str,
    samples: Vec<f64>,
    limit: f64,
}

pub fn run() -> Result<()> {
    if !is_rerun() {
        return suites::rerun_in_lab();
    }
    say("measuring, which takes under a minute");
    let figure = |what, unit, limit, samples| Figure { what, unit, samples, limit };
    let crowded = beside_a_foreign_set()?;
    let figures = [
        figure("A file edit is in force", "ms", 100.0, edits(3)?),
        figure("The same, beside a foreign set of 300,000 ranges", "ms", 100.0, crowded.edits),
        figure("That edit over a quiet node's", "times", 1.5, crowded.edit_ratios),
        figure("Peak memory there over a quiet node's", "times", 1.1, vec![crowded.memory_ratio]),
        figure("Flushed rules are back", "ms", 500.0, flushes()?),
        figure("10,000 ranges are in force", "ms", 1000.0, edits(LONG_LIST)?),
        figure("A new connection, 10,000 ranges over 3", "times", 1.05, connection_ratios()?),
        figure("Resident when idle", "MiB", OLD_AGENT_MIB, idle_memory()?),
    ];
    println!("| Measure | Median | Quartiles | Target | |\n|---|---|---|---|---|");
    for Figure { what, unit, samples, limit } in figures {
        let Spread { low, median, high } = Spread::of(&samples);
        let (digits, outcome) = (if unit == "times" { 3 } else { 1 }, if median < limit { "met" } else { "missed" });
        println!(
            "| {what} | {median:.digits$} {unit} | {low:.digits$} to {high:.digits$} | under {limit} | {outcome} |"
        );
    }
    Ok(())
}

/// The start of one of many ranges that do not touch.
fn nth_range(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 0).to_bits() + (index << 8))
}

/// `count` ranges, none of which is in the config of another `serial`.
fn config(count: u32, serial: u32) -> String {
    let ranges =
        (0..count).map(|index| format!("  - {}/29\n", Ipv4Addr::from_bits(nth_range(index).to_bits() + 16 * serial)));
    format!("nonMasqueradeCIDRs:\n{}", ranges.collect::<String>())
}

fn start(ranges: u32) -> Site {
    let node = Node::new();
    node.write_config(config(ranges, 0));
    let site = Site::on(node, Mode::Only, |launch| launch);
    // The first packet waits for ARP.
    site.masquerades(Family::V4.masqueraded());
    site
}

/// Milliseconds from the start of `change` until a new connection gets the verdict.
fn time_until(site: &Site, destination: IpAddr, masquerade: bool, change: impl FnOnce()) -> Result<f64> {
    let start = Instant::now();
    change();
    while site.masquerades(destination) != masquerade {
        ensure!(start.elapsed() < PATIENCE, "the verdict for {destination} never changed");
        thread::sleep(Duration::from_millis(1));
    }
    let taken = start.elapsed();
    // The next sample must not queue behind this one's read-back.
    site.agent.wait_condition("Programmed", "True", "InSync");
    thread::sleep(taken + Duration::from_millis(100));
    Ok(taken.as_secs_f64() * 1e3)
}

/// Replaces every range.
fn edit(site: &Site, ranges: u32, serial: u32) -> Result<f64> {
    let (text, last) = (config(ranges, serial), Ipv4Addr::from_bits(nth_range(ranges - 1).to_bits() + 16 * serial));
    ensure!(site.masquerades(last.into()), "{last} was exempt before the edit");
    time_until(site, last.into(), false, || site.node.write_config(text))
}

fn edits(ranges: u32) -> Result<Vec<f64>> {
    let site = start(ranges);
    (1..=SAMPLES as u32).map(|serial| edit(&site, ranges, serial)).collect()
}

struct Crowded {
    edits: Vec<f64>,
    edit_ratios: Vec<f64>,
    memory_ratio: f64,
}

/// Alternates with a quiet node. The set is loaded while the agent runs, so its notifications count too.
fn beside_a_foreign_set() -> Result<Crowded> {
    let (quiet, crowded) = (start(3), start(3));
    add_foreign_ranges(&crowded.node, FOREIGN_RANGES);
    let (mut edits, mut edit_ratios) = (Vec::new(), Vec::new());
    for serial in 1..=SAMPLES as u32 {
        let taken = edit(&crowded, 3, serial)?;
        edit_ratios.push(taken / edit(&quiet, 3, serial)?);
        edits.push(taken);
    }
    Ok(Crowded {
        edits,
        edit_ratios,
        memory_ratio: crowded.agent.memory_mib("VmHWM") / quiet.agent.memory_mib("VmHWM"),
    })
}

/// There are fewer samples than the repairs after which the agent backs off. The time includes the flush itself.
fn flushes() -> Result<Vec<f64>> {
    let site = start(3);
    (0..SAMPLES)
        .map(|_| time_until(&site, Family::V4.masqueraded(), true, || drop(site.node.nft("flush ruleset"))))
        .collect()
}

/// Alternates between two nodes, so that a change in the machine's load reaches both alike.
fn connection_ratios() -> Result<Vec<f64>> {
    let (short, long) = (start(3), start(LONG_LIST));
    let meter = Meter::new([short.agent.pid(), long.agent.pid()].into_iter())?;
    let pair = |round| {
        let order = if round % 2 == 0 { [&short, &long] } else { [&long, &short] };
        let (first, second) = (connection_cost(&meter, order[0])?, connection_cost(&meter, order[1])?);
        Ok(if round % 2 == 0 { second / first } else { first / second })
    };
    (0..PAIRS).map(pair).collect()
}

/// CPU seconds for masqueraded TCP connections. One thread drives both ends, so the kernel's work is on its clock.
fn connection_cost(meter: &Meter, site: &Site) -> Result<f64> {
    let listener = site.node.outside.enter(|| TcpListener::bind((Family::V4.masqueraded(), 0)))?;
    let (server, expected) = (listener.local_addr()?, site.node.ip(Family::V4));
    let clients = (0..CONNECTIONS).map(|_| Protocol::Tcp.socket(&site.pod, server)).collect::<Result<Vec<_>, _>>()?;
    clients.iter().try_for_each(|client| client.set_linger(Some(Duration::ZERO)))?;
    meter.cost(|| {
        clients.into_iter().try_for_each(|client| {
            client.connect(&server.into())?;
            let (_accepted, source) = listener.accept()?;
            ensure!(source.ip() == expected, "a connection was not masqueraded");
            // The client's reset ends both sides at once.
            drop(client);
            Ok(())
        })
    })
}

/// Each sample is a new agent that has been through a reload and a repair, and then left alone.
fn idle_memory() -> Result<Vec<f64>> {
    let sample = |_| {
        let site = start(3);
        site.apply(&config(3, 1));
        time_until(&site, Family::V4.masqueraded(), true, || drop(site.node.nft("flush ruleset")))?;
        thread::sleep(Duration::from_secs(2));
        Ok(site.agent.memory_mib("VmRSS"))
    };
    (0..3).map(sample).collect()
}
