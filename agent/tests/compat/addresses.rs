use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use berth::{
    ipam::{
        Ledger, Load, Record, RecordId, class,
        supply::{Decision, Facts, Supply},
    },
    model::{
        alias,
        blocks::{PodNeed, Pods, Settings},
        holds::network_status,
        net::Family,
        status::Hooking,
    },
    store::{
        Opened, Store,
        tombstones::{Tombstone, Tombstones},
    },
};
use serde_json::json;

use crate::samples::{attachment, parse};

fn ledger() -> Ledger {
    let mut ledger = Ledger::default();
    ledger.set_blocks(&[parse("10.0.0.0/24")]);
    ledger
}

#[test]
fn an_attachment_keeps_its_json_and_its_text() {
    let web = attachment("web", "10.0.0.50");
    let stored = json!({
        "kind": "attachment", "containerID": "web", "ifname": "eth0", "addresses": ["10.0.0.50"], "mtu": 1500,
        "netns": "/run/netns/x", "pod": {"namespace": "shop", "name": "web", "uid": ""},
        "optedOut": true, "shaped": false, "attempt": "1",
    });
    assert_eq!(json!(Record::Attachment(web.clone())), stored);
    assert_eq!(web.to_string(), "pod shop/web (container web/eth0)");
    assert_eq!(web.sandbox.barred(), Some(Hooking::OptedOut));
    assert_eq!(network_status(&web)[0]["ips"], json!(["10.0.0.50"]));
    let decoded = alias::decode(&alias::encode(&web), 1500).unwrap();
    assert_eq!((decoded.key, decoded.addresses), (web.key, web.addresses));
}

#[test]
fn the_ledger_lends_its_attachments_and_journals_every_change() {
    let (mut ledger, web, db) = (ledger(), attachment("web", "10.0.0.50"), attachment("db", "10.0.0.51"));
    ledger.attach(web.clone()).unwrap();
    ledger.attach(attachment("twin", "10.0.0.50")).unwrap_err();
    assert_eq!(ledger.attachments().collect::<Vec<_>>(), [&web]);
    assert_eq!(ledger.journal.0[&RecordId::Attachment(web.key.clone())], Some(Record::Attachment(web.clone())));
    assert_eq!(ledger.holder(web.addresses[0]), Some(&web.key));

    assert_eq!(ledger.recover(vec![db.clone()]), []);
    assert_eq!((ledger.get(&web.key), ledger.get(&db.key)), (None, Some(&db)));
    assert_eq!(ledger.detach(&db.key), Some(db.clone()));
    assert_eq!(ledger.journal.0[&RecordId::Attachment(db.key)], None);
    assert_eq!(ledger.attachments().count(), 0);
}

#[test]
fn the_store_gives_the_ledger_back() {
    let (folder, mut ledger, web) = (tempfile::tempdir().unwrap(), ledger(), attachment("web", "10.0.0.50"));
    ledger.attach(web.clone()).unwrap();
    let mut store = Store::open(folder.path()).unwrap().store;
    store.commit(&mut ledger.journal).unwrap();
    store.note("count", &7).unwrap();
    assert!(ledger.journal.0.is_empty());
    drop(store);

    let Opened { store, records, set_aside } = Store::open(folder.path()).unwrap();
    assert_eq!((store.recall("count"), set_aside), (Some(7), None));
    let restored = Ledger::restore(&records);
    assert_eq!((restored.get(&web.key), restored.free(Family::V4)), (Some(&web), ledger.free(Family::V4)));
}

#[test]
fn a_tombstone_covers_its_own_attempt_alone() {
    let (folder, web) = (tempfile::tempdir().unwrap(), attachment("web", "10.0.0.50"));
    let tombstones = Tombstones::beside(&folder.path().join("agent.sock"));
    let own = Tombstone { key: web.key.clone(), attempt: "1".into() };
    assert!(own.covers(&web) && !Tombstone::parse("web+eth0+2").unwrap().covers(&web));
    tombstones.leave(&own).unwrap();
    assert_eq!(tombstones.list(), std::slice::from_ref(&own));
    tombstones.remove(&own).unwrap();
    assert_eq!(tombstones.list(), []);
}

#[test]
fn the_supply_names_a_surplus_block_under_the_old_field_names() {
    let (mut ledger, surplus) = (ledger(), parse("10.1.0.0/28"));
    ledger.add_pooled(surplus);
    let need = PodNeed { uid: "u".into(), request: 1, uses_block: true, address: None };
    let load = Load::of(&Pods::from([(("shop".into(), "web".into()), need)]), &ledger);
    assert_eq!(load.requested, 1);

    let (families, unwanted) = (BTreeSet::from([Family::V4]), BTreeSet::new());
    let facts = Facts { load, families: &families, unwanted: &unwanted, advertised: Some(0) };
    let mut supply = Supply::new(Settings { spare: 4, return_delay: Duration::from_secs(1) });
    let start = Instant::now();
    let decisions = (0..3).map(|minute| supply.decide(&mut ledger, &facts, start + Duration::from_secs(minute * 60)));
    let Decision { sated, ripe, .. } = decisions.fold(Decision::default(), |_, last| last);
    assert_eq!((sated, ripe), (families, vec![surplus]));
}

#[test]
fn a_missing_class_has_its_reason_as_text() {
    let reason: &'static str = class::resolve("lan", &BTreeMap::new()).unwrap_err().reason;
    assert_eq!(reason, "ClassNotFound");
}
