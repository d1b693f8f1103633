use std::{fs, net::IpAddr, path::Path};

use berth_dataplane::conntrack::translated::Connection;
use berth_proto::{
    attachment::{Attachment, Key, PodRef, Sandbox},
    history::{Answer, MAX_ENTRIES, Question, Records},
};
use proptest::{collection::vec, prelude::*};

use super::{
    assignments::Assignments,
    database::Database,
    flow_files::{self, Kind, Reader, Record, Writer},
    flows::Flows,
    *,
};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn instant(second: i64) -> Window {
    Period::at(at(second)).window()
}

fn period(from: i64, until: i64) -> Period {
    Period { from: at(from), until: at(until), polled: at(until), listed: at(from) }
}

fn pod(name: &str, address: &str) -> Attachment {
    let pod = Some(PodRef { namespace: "shop".into(), name: name.into(), uid: format!("uid-{name}") });
    let (key, sandbox) =
        (Key { container_id: name.into(), ifname: "eth0".into() }, Sandbox { pod, ..Sandbox::default() });
    Attachment { key, addresses: vec![address.parse().unwrap()], claimed: Vec::new(), mtu: 1500, sandbox }
}

fn connection(id: u32) -> Connection {
    let [source, translated, destination] =
        ["10.0.0.1:1000", "192.0.2.11:2000", "[2001:db8::7]:443"].map(|it| it.parse().unwrap());
    Connection { id, protocol: 6, source, translated, destination }
}

fn record(kind: Kind, id: u32, second: i64) -> Record {
    Record { kind, connection: connection(id), when: instant(second) }
}

fn open(state_dir: &Path) -> Database {
    fs::create_dir_all(folder(state_dir)).unwrap();
    Database::open(&folder(state_dir), "node1").unwrap().0
}

fn ask(state_dir: &Path, about: &str, window: Window, now: i64) -> Answer {
    answer(state_dir, &Question { about: about.parse().unwrap(), to: None, window }, at(now)).unwrap()
}

fn pods(answer: &Answer) -> Vec<&str> {
    answer.entries.iter().map(|it| it.identity.pod.as_deref().unwrap_or("unknown")).collect()
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    /// Each second the address may change hands, and the agent may come or go. An earlier release serves the node meanwhile.
    #[test]
    fn an_answer_names_the_true_pod_or_a_gap(steps in vec((0..4_u8, 0..4_u8), 1..14)) {
        let state_dir = tempfile::tempdir().unwrap();
        let (mut database, mut holder, mut truth) = (open(state_dir.path()), None::<Attachment>, Vec::new());
        let mut agent = None::<(Assignments, i64)>;
        for (second, (pods_step, agents_step)) in (0..).step_by(10).zip(&steps) {
            if *agents_step == 0 {
                agent = None;
            } else if agent.is_none() {
                let mut assignments = Assignments::new("node1".into());
                holder.iter().for_each(|it| _ = assignments.attach(it, at(second), true));
                let last = database.periods(Records::Addresses).unwrap().last().map_or(Timestamp::MIN, |it| it.until);
                assignments.resume(database.still_open().unwrap(), last);
                agent = Some((assignments, second));
            }
            if *pods_step < 2 {
                let old = std::mem::replace(&mut holder, (*pods_step == 0).then(|| pod(&second.to_string(), "10.0.0.1")));
                if let Some((assignments, _)) = &mut agent {
                    old.iter().for_each(|it| _ = assignments.detach(&it.key, at(second + 1)));
                    holder.iter().for_each(|it| _ = assignments.attach(it, at(second + 2), false));
                }
            }
            if let Some((assignments, began)) = &mut agent {
                database.save(assignments.unsaved(), [(Records::Addresses, period(*began, second + 9))].into_iter()).unwrap();
                assignments.forget_unsaved();
            }
            truth.push((second + 5, holder.as_ref().map(|it| format!("shop/{}", it.key.container_id)), agent.is_some()));
        }
        for (second, holder, was_there) in truth {
            let answer = ask(state_dir.path(), "10.0.0.1", instant(second), 10 * steps.len() as i64 - 1);
            if answer.gaps.iter().all(|gap| gap.records != Records::Addresses) {
                prop_assert_eq!(pods(&answer), Vec::from_iter(holder.as_deref()));
            } else {
                prop_assert!(!was_there && answer.entries.is_empty(), "{answer:?}");
            }
        }
    }

    /// The log is complete, and lists the table, only in some tens of seconds.
    #[test]
    fn a_flow_is_shown_only_when_it_was_open_and_always_within_a_period(
        lives in vec((0..100_i64, 1..60_i64), 1..6),
        is_recording: [bool; 10],
    ) {
        let lives = Vec::from_iter(lives.into_iter().map(|(from, length)| 3 * from + 1..=3 * (from + length) + 1));
        let (mut periods, mut records) = (Vec::<Period>::new(), Vec::new());
        for second in (0..300).filter(|second| is_recording[*second as usize / 30]) {
            let resumes = periods.last().is_none_or(|it| it.until != at(second - 1));
            let from = if resumes { at(second) } else { periods.pop().unwrap().from };
            periods.push(Period { from, ..period(second, second) });
            for (id, life) in (0..).zip(&lives) {
                let kinds = [
                    (Kind::Listed, resumes && life.contains(&second)),
                    (Kind::Started, *life.start() == second),
                    (Kind::Ended, *life.end() == second),
                ];
                records.extend(kinds.into_iter().filter(|it| it.1).map(|(kind, _)| record(kind, id, second)));
            }
        }
        for second in 0..300 {
            let mut flows = Flows::new(&periods, instant(second), at(299));
            records.iter().for_each(|record| flows.see(*record));
            let shown: Vec<u32> = flows.finish().unwrap().iter().map(|it| it.connection.id).collect();
            for (id, life) in (0..).zip(&lives) {
                let count = shown.iter().filter(|it| **it == id).count();
                let is_open = usize::from(life.contains(&second));
                prop_assert!(count == is_open || (count == 0 && !is_recording[second as usize / 30]), "{id} at {second}");
            }
        }
    }
}

#[test]
fn an_owner_is_taken_only_from_the_pod_with_the_same_uid_and_outlasts_a_lost_store() {
    let mut assignments = Assignments::new("node1".into());
    assignments.see_owner("uid-early".into(), "Job/a".into());
    ["early", "late", "bare"].into_iter().for_each(|name| _ = assignments.attach(&pod(name, "10.0.0.1"), at(0), false));
    assignments.see_owner("uid-late".into(), "Job/b".into());
    assignments.see_owner("uid-of-a-namesake".into(), "Job/c".into());
    let saved: Vec<_> = assignments.unsaved().cloned().collect();
    assert!(saved.iter().map(|it| it.identity.owner.as_deref()).eq([None, Some("Job/a"), Some("Job/b")]));

    let (mut next, mut recovered) = (Assignments::new("node1".into()), pod("late", "10.0.0.1"));
    recovered.sandbox.pod.as_mut().unwrap().uid.clear();
    next.attach(&recovered, at(20), true);
    next.resume(saved.clone(), at(10));
    assert_eq!(next.unsaved().last(), saved.last());
}

#[test]
fn a_connection_that_began_as_its_source_changed_hands_has_both_pods_and_one_in_a_prefix_has_its_own() {
    let state_dir = tempfile::tempdir().unwrap();
    let mut assignments = Assignments::new("node1".into());
    assignments.attach(&pod("old", "10.0.0.1"), at(0), false);
    assignments.detach(&pod("old", "10.0.0.1").key, at(10));
    assignments.attach(
        &Attachment { claimed: vec!["10.0.0.0/29".parse().unwrap()], ..pod("new", "10.0.0.1") },
        at(11),
        false,
    );
    let periods = [Records::Addresses, Records::Flows].map(|records| (records, period(0, 30)));
    open(state_dir.path()).save(assignments.unsaved(), periods.into_iter()).unwrap();
    let unclear = Record { when: Window { from: at(9), until: at(12) }, ..record(Kind::Started, 1, 12) };
    let records = [unclear, record(Kind::Ended, 1, 13), record(Kind::Started, 2, 20)];
    Writer::create(&folder(state_dir.path()), at(0)).unwrap().append(&records).unwrap();

    assert_eq!(pods(&ask(state_dir.path(), "192.0.2.11:2000", instant(12), 30)), ["shop/old", "shop/new"]);
    assert_eq!(pods(&ask(state_dir.path(), "192.0.2.11:2000", instant(25), 30)), ["shop/new"]);
    assert_eq!(pods(&ask(state_dir.path(), "10.0.0.6", Window::ALWAYS, 30)), ["shop/new"]);
    let source: IpAddr = "10.0.0.1".parse().unwrap();
    assert_eq!(assignments.holder(source, unclear.when), None);
    assert_eq!(assignments.holder(source, instant(5)).unwrap().pod.as_deref(), Some("shop/old"));
}

#[test]
fn trimming_keeps_the_newest_and_the_open_and_makes_a_gap_of_the_rest() {
    let state_dir = tempfile::tempdir().unwrap();
    let (mut database, mut assignments) = (open(state_dir.path()), Assignments::new("node1".into()));
    assignments.attach(&pod("stayer", "10.0.0.2"), at(0), false);
    for number in 0..4000 {
        let pod = pod(&number.to_string(), "10.0.0.1");
        assignments.attach(&pod, at(2 * number), false);
        assignments.detach(&pod.key, at(2 * number + 1));
    }
    database.save(assignments.unsaved(), [(Records::Addresses, period(0, 8000))].into_iter()).unwrap();
    let ask = |about, second| ask(state_dir.path(), about, instant(second), 8000);

    database.trim(at(1000), u64::MAX).unwrap();
    assert_eq!((pods(&ask("10.0.0.1", 998)), ask("10.0.0.1", 998).gaps[0].until), (vec![], Some(at(999))));
    assert_eq!(pods(&ask("10.0.0.1", 1000)), ["shop/500"]);
    database.trim(at(1000), 256 << 10).unwrap();
    assert_eq!((pods(&ask("10.0.0.1", 1000)), ask("10.0.0.1", 1000).gaps.len()), (vec![], 1));
    assert_eq!(pods(&ask("10.0.0.1", 7998)), ["shop/3999"]);
    assert_eq!((pods(&ask("10.0.0.2", 1)), ask("10.0.0.2", 1).gaps), (vec!["shop/stayer"], vec![]));
    drop(database);
    assert!(folder(state_dir.path()).join(database::FILE).metadata().unwrap().len() <= 256 << 10);
}

#[test]
fn flow_files_outlast_a_torn_end_and_go_oldest_first() {
    let folder = tempfile::tempdir().unwrap();
    let written: Vec<_> = (0..5000).map(|id| record(Kind::Started, id, 1)).collect();
    // The clock is set back between the two.
    for (start, half) in [at(5), at(0)].into_iter().zip(written.chunks(2500)) {
        Writer::create(folder.path(), start).unwrap().append(half).unwrap();
    }
    for file in fs::read_dir(folder.path()).unwrap().map(|it| it.unwrap().path()) {
        fs::write(&file, [fs::read(&file).unwrap(), vec![0; 100]].concat()).unwrap();
    }
    let read = || {
        let mut records = Vec::new();
        Reader::open(folder.path()).unwrap().scan("192.0.2.11:2000".parse().unwrap(), |it| records.push(it)).unwrap();
        records
    };
    assert!(read() == written);
    flow_files::trim(folder.path(), |bytes, _| bytes < 200_000).unwrap();
    assert!(read() == written[2500..]);
}

#[test]
fn too_long_an_answer_and_a_later_format_are_refused() {
    let state_dir = tempfile::tempdir().unwrap();
    drop(open(state_dir.path()));
    let records: Vec<_> = (0..=MAX_ENTRIES as u32).map(|id| record(Kind::Started, id, 1)).collect();
    Writer::create(&folder(state_dir.path()), at(0)).unwrap().append(&records).unwrap();
    let question = Question { about: "192.0.2.11".parse().unwrap(), to: None, window: Window::ALWAYS };
    let refusal = || format!("{:#}", answer(state_dir.path(), &question, at(2)).unwrap_err());
    assert!(refusal().contains("narrow the question"));

    let file = folder(state_dir.path()).join(database::FILE);
    rusqlite::Connection::open(&file).unwrap().execute_batch("PRAGMA user_version = 2").unwrap();
    let before = fs::read(&file).unwrap();
    assert!(refusal().contains("has format 2") && Database::open(&folder(state_dir.path()), "node1").is_err());
    assert!(fs::read(&file).unwrap() == before);
}

#[test]
fn a_silent_connection_is_shown_until_it_is_known_to_have_gone() {
    let vanished = Record { when: Window { from: at(0), until: at(60) }, ..record(Kind::Vanished, 1, 0) };
    let periods = [period(0, 100)];
    let ends = [10, 70].map(|second| {
        let mut flows = Flows::new(&periods, instant(second), at(100));
        [record(Kind::ListedSilent, 1, 0), vanished].into_iter().for_each(|record| flows.see(record));
        Vec::from_iter(flows.finish().unwrap().iter().map(|it| (it.until, it.ended_later)))
    });
    assert_eq!(ends, [vec![(Some(at(0)), true)], vec![]]);
}

#[test]
fn a_period_whose_listing_was_deleted_is_a_gap() {
    let state_dir = tempfile::tempdir().unwrap();
    let mut database = open(state_dir.path());
    Writer::create(&folder(state_dir.path()), at(10)).unwrap().append(&[record(Kind::Started, 1, 11)]).unwrap();
    for (listed, gaps) in [(5, 1), (15, 0)] {
        database
            .save([].into_iter(), [(Records::Flows, Period { listed: at(listed), ..period(0, 30) })].into_iter())
            .unwrap();
        assert_eq!(ask(state_dir.path(), "192.0.2.11:1", instant(12), 30).gaps.len(), gaps);
    }
}
