//! Answers a question from the files.

use std::{
    collections::{BTreeMap, btree_map},
    net::IpAddr,
    path::Path,
};

use anyhow::{Context, Result};
use berth_proto::history::{Answer, Entry, Gap, Identity, MAX_ENTRIES, Question, Records, TOO_MANY, Window};
use jiff::Timestamp;

use super::{
    Period,
    database::Database,
    flow_files::Reader,
    flows::{Flow, Flows},
    lines::translation,
};

/// `now` is a time before the agent was asked to bring the files up to date.
pub fn answer(state_dir: &Path, question: &Question, now: Timestamp) -> Result<Answer> {
    let folder = super::folder(state_dir);
    let cannot = || format!("cannot read the history in {}", folder.display());
    let database = Database::open_to_read(&folder).with_context(cannot)?.with_context(|| {
        format!(
            "there is no history in {}; run this on a node where the agent has run, or give --state-dir",
            folder.display()
        )
    })?;
    look_up(&database, &folder, question, now).with_context(cannot)?.context(TOO_MANY)
}

/// None if too many records match.
fn look_up(database: &Database, folder: &Path, question: &Question, now: Timestamp) -> Result<Option<Answer>> {
    let (Question { about, to, window }, (node, horizon)) = (*question, database.node()?);
    let address_periods = since(database.periods(Records::Addresses)?, horizon);
    let last_recorded = address_periods.iter().map(|period| period.until).max().unwrap_or(horizon);
    let holders_of = |address: IpAddr| -> Result<Vec<Entry>> {
        let entries = database.assignments_of(address)?.into_iter().map(|it| it.entry(address));
        // With the agent away, nobody knows whether the pod is still there.
        let limit = |it: Entry| match it.until {
            None if last_recorded < now => Entry { until: Some(last_recorded.max(it.from)), ended_later: true, ..it },
            _ => it,
        };
        Ok(entries.map(limit).collect())
    };
    let holders = holders_of(about.address)?;
    let mut entries: Vec<Entry> = holders.iter().filter(|it| it.window().overlaps(window)).cloned().collect();

    let files = Reader::open(folder)?;
    let oldest = files.oldest.unwrap_or(Timestamp::MAX);
    let mut flow_periods = since(database.periods(Records::Flows)?, oldest);
    // Without its listing, a period lacks the connections that outlasted it.
    flow_periods.retain(|period| oldest <= period.listed);
    let mut flows = Flows::new(&flow_periods, window, now);
    let is_translated = files.scan(about, |record| {
        if to.is_none_or(|to| to.matches(record.connection.destination)) {
            flows.see(record);
        }
    })?;
    let Some(flows) = flows.finish() else { return Ok(None) };
    let (is_a_pods, mut sources) = (!entries.is_empty(), BTreeMap::new());
    for Flow { connection, began, began_earlier, until, ended_later } in flows {
        let holders = match sources.entry(connection.source.ip()) {
            btree_map::Entry::Vacant(vacant) => vacant.insert(holders_of(connection.source.ip())?),
            known => known.or_default(),
        };
        let (identity, translation) = (Identity::default(), Some(translation(&connection, &node)));
        let entry = Entry {
            identity,
            address: about.address,
            from: began.from,
            until,
            began_by: (!began_earlier).then_some(began.until),
            began_earlier,
            ended_later,
            translation,
        };
        entries.extend(entry.attributed(holders, began));
    }
    entries.sort_by_key(|entry| (entry.from, entry.translation.as_ref().map(|it| (it.port, it.destination))));

    // A pod's own address is not translated to, and a node's is given to no pod.
    let mut gaps = Vec::new();
    if !holders.is_empty() || !is_translated {
        gaps.extend(gaps_in(Records::Addresses, &address_periods, &holders, &node, now));
    }
    if !is_a_pods && (holders.is_empty() || is_translated || about.port.is_some() || to.is_some()) {
        gaps.extend(gaps_in(Records::Flows, &flow_periods, &[], &node, now));
    }
    gaps.retain(|it| {
        it.from.is_none_or(|from| from < window.until) && it.until.is_none_or(|until| window.from < until)
    });
    Ok((entries.len() <= MAX_ENTRIES).then_some(Answer { entries, gaps }))
}

/// What remains of the periods once the records before `horizon` have been deleted.
fn since(periods: Vec<Period>, horizon: Timestamp) -> Vec<Period> {
    let left = periods.into_iter().filter(|period| horizon <= period.until);
    left.map(|period| Period { from: period.from.max(horizon), ..period }).collect()
}

/// The times outside the periods, unless one of `holders` is known to have had the address then.
fn gaps_in(records: Records, periods: &[Period], holders: &[Entry], node: &str, now: Timestamp) -> Vec<Gap> {
    let mut known: Vec<Window> =
        periods.iter().map(|it| it.window()).chain(holders.iter().map(Entry::window)).collect();
    known.sort_by_key(|window| window.from);
    let name = |holder: Option<&Entry>| holder.and_then(|it| it.identity.pod.clone());
    let gap = |from: Option<Timestamp>, until: Option<Timestamp>| Gap {
        node: node.into(),
        records,
        from,
        until,
        pod_before: name(holders.iter().find(|it| it.ended_later && it.until == from)),
        pod_after: name(holders.iter().find(|it| it.began_earlier && Some(it.from) == until)),
    };
    let (mut gaps, mut known_until) = (Vec::new(), None);
    for window in known {
        gaps.extend((known_until < Some(window.from)).then(|| gap(known_until, Some(window.from))));
        known_until = known_until.max(Some(window.until));
    }
    gaps.extend((known_until < Some(now)).then(|| gap(known_until, None)));
    gaps
}
