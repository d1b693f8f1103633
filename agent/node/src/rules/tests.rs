//! Drives the reconciler with made-up answers from the kernel.

use std::time::{Duration, Instant};

use berth_dataplane::nft::{Listing, Members, Rules, Scope, monitor::Commit};
use berth_policy::masquerade::{Options, PortRanges, Translation};
use berth_proto::kernel::{Element, Set};

use super::{
    effects::{Effect, Input, Snapshot, Timer},
    messages::{Command, Config, Event},
    reconciler::Reconciler,
};

const SCOPE: Scope = Scope::Pods { offload: None, tunnel: None, probes: false };
const GENERATION: u32 = 100;

struct Rig {
    reconciler: Reconciler,
    now: Instant,
}

fn translation() -> Translation {
    Translation { random_fully: true, to_ports: PortRanges::default() }
}

fn net(text: &str) -> Element {
    text.parse::<ipnet::IpNet>().unwrap().into()
}

fn table(members: &[(Set, &str)]) -> Listing {
    let mut sets = Members::new();
    members.iter().for_each(|(set, text)| _ = sets.entry(*set).or_default().insert(net(text)));
    let rules = Rules {
        scope: SCOPE,
        translation: translation(),
        snat: Vec::new(),
        own_addresses: Vec::new(),
        layout: Default::default(),
        has_egress: false,
    };
    rules.table().compile(&sets).unwrap()
}

fn usual_table() -> Listing {
    table(&[(Set::Exempt, "10.0.0.0/16")])
}

fn files(ranges: &str) -> Vec<(String, Vec<u8>)> {
    let text = format!("nonMasqueradeCIDRs: [{ranges}]\nmasqLinkLocal: true\nmasqLinkLocalIPv6: true");
    vec![("config".into(), text.into())]
}

fn config(ranges: &str) -> Input {
    Input::Command(Command::Config { files: files(ranges), version: ranges.into() })
}

fn read(listing: Option<Listing>) -> Input {
    Input::TableRead(Ok(Snapshot { generation: GENERATION, listing }))
}

fn tampering(generation: Option<u32>) -> Input {
    Input::Commit(Commit { generation, touched_ours: true, touched_host_firewall: false })
}

fn pod_range(add: bool) -> Input {
    Input::Command(Command::Change([((Set::Pods, net("10.244.1.0/24")), add)].into()))
}

fn refused() -> Input {
    Input::Written(Err("no".into()))
}

const SYNC: Input = Input::Due(Timer::Sync);
const WRITTEN: Input = Input::Written(Ok(()));

impl Rig {
    fn new(present: Option<&Listing>) -> Self {
        let config = Config {
            file: None,
            options: Options::default(),
            translation: translation(),
            old_chain: String::new(),
            resync_interval: None,
            prepares_rollback: false,
        };
        let mut rig = Self { reconciler: Reconciler::new(&config, SCOPE, None, present), now: Instant::now() };
        rig.reconciler.start(rig.now);
        rig
    }

    fn in_sync() -> Self {
        let mut rig = Self::new(None);
        let said = rig.give([config("10.0.0.0/16"), SYNC, read(Some(usual_table()))]);
        assert_eq!(said, ["read", "policy config", "InSync, in force"]);
        rig
    }

    /// The effects that touch the kernel or that a user sees, in short.
    fn give(&mut self, inputs: impl IntoIterator<Item = Input>) -> Vec<String> {
        let effects = inputs.into_iter().flat_map(|input| self.reconciler.handle(input, self.now));
        let short = effects.filter_map(|effect| match effect {
            Effect::ReadTable => Some("read".into()),
            Effect::ReadGeneration => Some("read the generation".into()),
            Effect::Write(transaction) => Some(transaction.to_string()),
            Effect::RestartFlows { .. } => Some("restart flows".into()),
            Effect::CountRepair(drift) => Some(format!("repaired: {drift}")),
            Effect::ShowPolicy(policy) => Some(format!("policy {}", policy.source)),
            Effect::ShowRules { state, in_force } => {
                Some(format!("{}, {}in force", state.reason, if in_force { "" } else { "not " }))
            }
            Effect::Emit(Event::BarrierPassed(ticket)) => Some(format!("barrier {ticket}")),
            _ => None,
        });
        short.collect()
    }
}

#[test]
fn nothing_is_written_before_there_is_a_policy() {
    let mut rig = Rig::new(None);
    assert_eq!(rig.give([pod_range(true), Input::Command(Command::Barrier(1)), SYNC]), [""; 0]);
}

#[test]
fn a_restart_keeps_the_tables_policy_and_other_nodes_members() {
    let present = table(&[(Set::Exempt, "10.0.0.0/16"), (Set::Pods, "10.244.1.0/24")]);
    let mut rig = Rig::new(Some(&present));
    assert_eq!(rig.give([SYNC, read(Some(present))]), ["read", "policy retained", "InSync, in force"]);
}

#[test]
fn an_edit_writes_only_its_elements_and_shows_once_the_kernel_has_them() {
    let mut rig = Rig::in_sync();
    // The second range merges with the first.
    let said = rig.give([config("10.0.0.0/16, 10.1.0.0/16, 11.0.0.0/16"), SYNC]);
    assert_eq!(said, ["delete 1 element(s) from exempt4; add 2 element(s) to exempt4"]);
    assert_eq!(rig.give([WRITTEN]), ["policy config", "InSync, in force"]);
}

#[test]
fn a_barrier_passes_once_earlier_changes_are_written_or_undone() {
    let mut rig = Rig::in_sync();
    let barrier = |ticket| Input::Command(Command::Barrier(ticket));
    assert_eq!(rig.give([barrier(1)]), ["barrier 1"]);
    assert_eq!(rig.give([pod_range(true), barrier(2), SYNC]), ["add 1 element(s) to pods4"]);
    assert_eq!(rig.give([WRITTEN]), ["barrier 2"]);
    assert_eq!(rig.give([pod_range(false), barrier(3), pod_range(true), SYNC]), ["barrier 3"]);
}

#[test]
fn a_refused_change_is_tried_less_gently_and_leaves_the_old_rules_in_force() {
    let mut rig = Rig::in_sync();
    rig.give([pod_range(true), Input::Command(Command::Barrier(1)), SYNC]);
    assert_eq!(rig.give([refused(), read(Some(usual_table()))]), ["read", "add 1 element(s) to pods4"]);
    let refill = rig.give([refused()]).concat();
    assert!(refill.starts_with("delete all rules; empty the set") && !refill.contains("the chain"), "{refill}");
    assert!(rig.give([refused()]).concat().starts_with("add the table; delete the table; add the table;"));
    assert_eq!(rig.give([refused()]), ["RulesFailed, in force"]);

    let right = table(&[(Set::Exempt, "10.0.0.0/16"), (Set::Pods, "10.244.1.0/24")]);
    rig.give([SYNC, read(Some(usual_table()))]);
    assert_eq!(rig.give([WRITTEN, read(Some(right))]), ["read", "InSync, in force", "barrier 1"]);
}

#[test]
fn drift_is_shown_repaired_and_counted() {
    let mut rig = Rig::in_sync();
    let said = rig.give([tampering(Some(GENERATION + 1)), SYNC, read(Some(table(&[])))]);
    assert_eq!(said, ["read", "RulesMissing, not in force", "add 1 element(s) to exempt4"]);
    assert_eq!(
        rig.give([WRITTEN, read(Some(usual_table()))]),
        ["read", "restart flows", "repaired: the set exempt4 is missing or changed", "InSync, in force"]
    );
}

#[test]
fn the_table_is_read_again_only_after_a_transaction_that_the_last_reading_missed() {
    let mut rig = Rig::in_sync();
    assert_eq!(rig.give([tampering(Some(GENERATION - 1)), tampering(Some(GENERATION)), SYNC]), [""; 0]);
    assert_eq!(rig.give([tampering(None), Input::GenerationRead(Some(GENERATION)), SYNC]), ["read the generation"]);
    let said = rig.give([Input::Due(Timer::Resync), Input::GenerationRead(Some(GENERATION + 1)), SYNC]);
    assert_eq!(said, ["read the generation", "read"]);
}

#[test]
fn a_fight_over_the_table_is_paced() {
    let mut rig = Rig::in_sync();
    rig.give([tampering(Some(GENERATION + 1))]);
    for _ in 0..10 {
        let said = rig.give([SYNC, read(None), WRITTEN, read(None)]);
        assert_eq!(said.last().unwrap(), "RulesFailed, not in force");
    }
    assert_eq!(rig.give([SYNC, read(None)]), ["read", "Contested, not in force"]);
    rig.now += Duration::from_secs(1);
    assert_eq!(rig.give([SYNC, read(None)])[1], "RulesMissing, not in force");
}

#[test]
fn a_file_that_turns_empty_counts_only_when_it_is_read_again() {
    let mut rig = Rig::in_sync();
    rig.give([Input::FilesRead(Ok(files("10.0.0.0/16"))), SYNC]);
    let effects = rig.reconciler.handle(Input::FilesRead(Ok(Vec::new())), rig.now);
    assert_eq!(effects, [Effect::Reschedule(Timer::ReadFiles, rig.now + Duration::from_millis(250))]);
    assert!(rig.give([Input::FilesRead(Ok(Vec::new())), SYNC, WRITTEN]).contains(&"policy defaults".into()));
}
