//! With the flow log, the records also go to standard output as JSON lines, for a collector to keep when the node has gone.

use std::{collections::HashMap, io::Write, net::IpAddr};

use berth_dataplane::conntrack::translated::Connection;
use berth_proto::{
    history::{Entry, Identity, Translation},
    net::protocol_name,
};
use ipnet::IpNet;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    assignments::{Assignment, Assignments},
    flow_files::{Kind, Record},
};

#[derive(Serialize)]
struct AddressLine {
    record: &'static str,
    prefix: IpNet,
    #[serde(flatten)]
    entry: Entry,
}

#[derive(Serialize)]
struct FlowLine<'a> {
    record: &'static str,
    time: &'a str,
    #[serde(flatten)]
    identity: Option<&'a Identity>,
    address: IpAddr,
    #[serde(flatten)]
    translation: Translation,
}

pub fn translation(connection: &Connection, node: &str) -> Translation {
    let protocol = protocol_name(connection.protocol);
    let Connection { source, translated, destination, .. } = *connection;
    Translation { port: translated.port(), protocol, source, destination, translated_on: node.into() }
}

pub fn addresses(assignments: &[Assignment]) {
    print(assignments.iter().map(|it| {
        let record = if it.until.is_some() { "addressReleased" } else { "addressAssigned" };
        AddressLine { record, prefix: it.prefix, entry: it.entry(it.prefix.addr()) }
    }));
}

/// The records are those of one batch, and so share their time.
pub fn flows(records: &[Record], assignments: &Assignments, node: &str) {
    let Some(&Record { when, .. }) = records.first() else { return };
    let (time, mut holders) = (when.until.to_string(), HashMap::new());
    print(records.iter().map(|Record { kind, connection, .. }| {
        let source = connection.source.ip();
        let mut holder = || *holders.entry(source).or_insert_with(|| assignments.holder(source, when));
        // By the time that a connection ends, another pod may have its source address.
        let (record, identity) = match kind {
            Kind::Started => ("flowStarted", holder()),
            Kind::Listed | Kind::ListedSilent => ("flowOpen", holder()),
            Kind::Ended | Kind::Vanished => ("flowEnded", None),
        };
        FlowLine {
            record,
            time: &time,
            identity,
            address: connection.translated.ip(),
            translation: translation(connection, node),
        }
    }));
}

/// Says that the lines before this one may lack some.
pub fn restart(record: &'static str, node: &str, time: Timestamp) {
    print([serde_json::json!({"record": record, "time": time, "node": node})]);
}

/// A collector that has gone costs only its lines.
fn print(lines: impl IntoIterator<Item = impl Serialize>) {
    let (mut text, mut lines) = (Vec::new(), lines.into_iter().peekable());
    while let Some(line) = lines.next() {
        if serde_json::to_writer(&mut text, &line).is_ok() {
            text.push(b'\n');
        }
        if text.len() > 60_000 || lines.peek().is_none() {
            _ = std::io::stdout().write_all(&text);
            text.clear();
        }
    }
}
