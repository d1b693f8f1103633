//! Real `nft` as the judge of what berth compiles.

use std::{env, fs, path::Path};

use berth_dataplane::nft::{Layout, PrefixSet, Rules, Scope};
use berth_policy::masquerade::Translation;
use berth_tests::lab::{Netns, Run};
use nftables::helper::{DEFAULT_ARGS, apply_ruleset_raw};

use super::support::{FULL, TUNNEL, listed, members, new_nft, read, rules, write};

fn translating(scope: Scope, random_fully: bool, ports: &str, snat: &[&str]) -> Rules {
    let translation = Translation { random_fully, to_ports: ports.parse().unwrap() };
    Rules { translation, snat: snat.iter().map(|it| it.parse().unwrap()).collect(), ..rules(scope) }
}

/// Every scope, every option of translation, and prefix sets.
fn models() -> Vec<Rules> {
    let mut models = vec![rules(Scope::Everything { ipv6: false }), Rules { own_addresses: Vec::new(), ..rules(FULL) }];
    let prefix_sets = ["pods4_24", "pods6_64", "claims4_32"].map(|name| PrefixSet::named(name).unwrap());
    models.push(Rules { layout: Layout(prefix_sets.into()), ..rules(FULL) });
    for offload in [None, Some(0x1000)] {
        models.extend(
            [None, Some(TUNNEL)].map(|tunnel| rules(Scope::Pods { offload, tunnel, probes: tunnel.is_none() })),
        );
    }
    for random_fully in [false, true] {
        for ports in ["", "2000-2999,4000,5000-65535"] {
            let addresses = [&[][..], &["192.0.2.50", "2001:db8::50"]];
            models.extend(addresses.map(|it| translating(Scope::Everything { ipv6: true }, random_fully, ports, it)));
        }
    }
    models
}

fn load_with(program: &str, netns: &Netns, rules: &Rules) {
    // The crate cannot write these two as nft reads them.
    let json = serde_json::to_string(&rules.table().to_nftables(&members()))
        .unwrap()
        .replace(r#"{"payload":{"protocol":"rt","field":"ipsec"}}"#, r#"{"rt":{"key":"ipsec"}}"#)
        .replace(r#""notrack""#, r#"{"notrack":null}"#);
    // nft 1.0.6 does not read this flag from JSON, and infers it from the rule that updates the set.
    let json = json.replace(r#""dynamic","#, "").replace(r#","dynamic""#, "");
    netns.enter(|| apply_ruleset_raw(&json, Some(program), DEFAULT_ARGS)).unwrap();
}

/// Names the first line that differs.
#[track_caller]
fn assert_same(ours: &str, theirs: &str, context: &str) {
    ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{context}"));
    assert_eq!(ours, theirs, "{context}");
}

#[test]
fn both_versions_of_nft_list_berths_table_as_they_list_their_own_of_the_same_model() {
    let (ours, theirs) = (Netns::new(), Netns::new());
    assert!(ours.command(new_nft()).arg("--version").run().contains(" v1.1."));
    for rules in models() {
        ours.nft("flush ruleset");
        write(&ours, &rules, &members());
        for program in ["nft", &new_nft()] {
            load_with(program, &theirs, &rules);
            assert_same(&listed(&ours, program), &listed(&theirs, program), &format!("{program}, {rules:?}"));
            // berth reads nft's work as its own, so the instructions are the same and not only the text.
            let (ours, loaded) = (read(&ours), read(&theirs));
            assert_eq!(loaded.difference(&ours), None, "{program}, {rules:?}\n{loaded}\n{ours}");
            assert_eq!(loaded.snat, rules.snat);
            theirs.command(program).args(["flush", "ruleset"]).run();
        }
    }
}

#[test]
fn the_rules_match_their_snapshots() {
    let ports = translating(Scope::Everything { ipv6: false }, false, "2000-2999,4000", &["192.0.2.50"]);
    for (name, rules) in [("pods", rules(FULL)), ("masquerade-only", ports)] {
        let netns = Netns::new();
        write(&netns, &rules, &members());
        // As nft lists it, and as `berth doctor --bundle` does.
        for (extension, text) in [("nft", listed(&netns, &new_nft())), ("bundle", read(&netns).to_string())] {
            let file = Path::new(env!("CARGO_MANIFEST_DIR"))
                .join(format!("tests/coexistence/rules/snapshots/{name}.{extension}"));
            if env::var_os("BERTH_UPDATE_SNAPSHOTS").is_some() {
                fs::write(&file, &text).unwrap();
            }
            let snapshot = fs::read_to_string(&file).unwrap();
            let hint = format!("if {name}.{extension} should change, run again with BERTH_UPDATE_SNAPSHOTS=1");
            assert_same(&text, &snapshot, &hint);
        }
    }
}
