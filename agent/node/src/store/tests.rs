use berth_ipam::Ledger;
use berth_policy::masquerade::Policy;

use super::*;

/// Written by the first release. Every later one must open it whole.
const FORMAT_1: &[u8] = include_bytes!("format-1.db");

fn folder_with(bytes: &[u8]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(FILE), bytes).unwrap();
    folder
}

fn edit(folder: &Path, sql: &str) {
    Connection::open(folder.join(FILE)).unwrap().execute_batch(sql).unwrap();
}

#[test]
fn the_first_format_opens_whole() {
    let folder = folder_with(FORMAT_1);
    let Opened { store, records, set_aside } = Store::open(folder.path()).unwrap();
    assert_eq!(set_aside, None);
    let ledger = Ledger::restore(&records);
    let blocks: Vec<_> = ledger.blocks().iter().map(|block| (block.cidr().to_string(), block.used())).collect();
    assert_eq!(blocks, [("10.244.1.0/29".into(), 2), ("fd00:244:1::/64".into(), 2)]);
    let web = ledger.attachments().next().unwrap();
    assert_eq!(web.to_string(), "pod shop/web (container c1/eth0)");
    assert_eq!((web.mtu, web.sandbox.opted_out, web.sandbox.netns.as_str()), (1500, true, "/run/netns/c1"));
    // All six IPv4 addresses have been used, and .5 was released first.
    assert_eq!(berth_proto::list(ledger.pick(&[]).unwrap()), "10.244.1.5, fd00:244:1::107");
    let policy: Policy = store.recall("policy").unwrap();
    assert_eq!(berth_proto::list(policy.non_masquerade), "192.0.2.0/24");
}

#[test]
fn what_a_later_release_added_is_skipped_and_kept() {
    let folder = folder_with(FORMAT_1);
    edit(
        folder.path(),
        "INSERT INTO records VALUES ('new', 'k', '?'); UPDATE records SET value = json_set(value, '$.x', 1) WHERE kind != 'new'",
    );
    let Opened { mut store, records, set_aside } = Store::open(folder.path()).unwrap();
    let mut ledger = Ledger::restore(&records);
    assert_eq!((ledger.attachments().count(), set_aside), (2, None));
    ledger.recover(Vec::new());
    store.commit(&mut ledger.journal).unwrap();
    let count = |kind| -> u32 {
        store.connection.query_row("SELECT count(*) FROM records WHERE kind = ?", [kind], |row| row.get(0)).unwrap()
    };
    assert_eq!((count("new"), count("attachment")), (1, 0));
}

#[test]
fn a_later_format_is_refused_and_left_as_it_was() {
    let folder = folder_with(FORMAT_1);
    edit(folder.path(), "PRAGMA user_version = 2");
    let before = fs::read(folder.path().join(FILE)).unwrap();
    let error = format!("{:#}", Store::open(folder.path()).err().unwrap());
    assert!(error.contains("format 2") && error.contains("up to format 1"), "{error}");
    assert_eq!(fs::read(folder.path().join(FILE)).unwrap(), before);
}

#[test]
fn damage_is_set_aside() {
    let bad_row = folder_with(FORMAT_1);
    edit(bad_row.path(), "UPDATE records SET value = '{' WHERE kind = 'block'");
    let no_table = folder_with(FORMAT_1);
    edit(no_table.path(), "DROP TABLE records");
    for folder in [folder_with(&[7; 9000]), folder_with(&FORMAT_1[..4200]), bad_row, no_table] {
        let opened = Store::open(folder.path()).unwrap();
        assert_eq!(opened.records, []);
        let message = opened.set_aside.unwrap();
        assert!(Path::new(message.rsplit(' ').next().unwrap()).exists(), "{message}");
    }
}

#[test]
fn a_folder_serves_one_agent_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let _first = Store::open(folder.path()).unwrap();
    assert!(Store::open(folder.path()).err().unwrap().to_string().contains("another berth agent"));
}
