//! Real `nft` as the judge of what berth compiles.

use std::{env, fs, path::Path};

use berth_dataplane::nft::{
    EgressPart, EgressRules, Layout, PolicyPart, PolicyRules, PrefixSet, Rules, Scope, Table, Transaction, Writer,
};
use berth_policy::{
    egress::{Destinations, Outcome, Plan, Step},
    masquerade::Translation,
    network::testing::RandomCluster,
};
use berth_proto::egress::EgressAddress;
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

fn load_with(program: &str, netns: &Netns, table: &Table) {
    // The crate cannot write these four as nft reads them.
    let json = serde_json::to_string(&table.to_nftables(&members()))
        .unwrap()
        .replace(r#""map":"ipv4_addr""#, r#""map":"verdict""#)
        .replace(r#"{"payload":{"protocol":"rt","field":"ipsec"}}"#, r#"{"rt":{"key":"ipsec"}}"#)
        .replace(r#""op":"add""#, r#""op":"delete""#)
        .replace(r#""notrack""#, r#"{"notrack":null}"#);
    // nft 1.0.6 does not read this flag from JSON, and infers it from the rule that updates the set.
    let json = json.replace(r#""dynamic","#, "").replace(r#","dynamic""#, "");
    netns.enter(|| apply_ruleset_raw(&json, Some(program), DEFAULT_ARGS)).unwrap();
}

/// nft lists a hash set in the kernel's order, which differs between two sets of the same members.
fn words(netns: &Netns, program: &str) -> Vec<String> {
    let mut words: Vec<_> = listed(netns, program).replace(',', " ").split_whitespace().map(String::from).collect();
    words.sort();
    words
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
            load_with(program, &theirs, &rules.table());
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
fn both_versions_of_nft_list_the_rules_of_network_policy_as_the_newer_lists_its_own() {
    let (ours, theirs, mut texts) = (Netns::new(), Netns::new(), String::new());
    let host = |at: u8| [format!("10.0.0.{at}"), format!("fd00::{at}")].map(|it| it.parse().unwrap()).to_vec();
    let local = (0..3).map(|at| (format!("berth{at}"), host(at))).collect();
    let mut cluster = RandomCluster::new(1, local, (3..7).map(host).collect());
    for round in 0..8 {
        (0..12).for_each(|_| _ = cluster.change());
        cluster.enforcer.start_afresh();
        let settings = PolicyRules { audits: round % 2 == 0, logs: round % 4 < 2, probes: round < 4 };
        let table = PolicyPart::model(settings, &cluster.enforcer.take_delta());
        let wanted = table.compile(&members()).unwrap();
        ours.enter(Writer::open).unwrap().commit(&Transaction::replace(&wanted)).unwrap();
        // nft 1.0.6 miscompiles a lookup in concatenated ranges, so it only lists.
        theirs.command(new_nft()).args(["flush", "ruleset"]).run();
        load_with(&new_nft(), &theirs, &table);
        assert_eq!(
            read(&theirs).difference(&wanted),
            None,
            "round {round}
{}
{wanted}",
            read(&theirs)
        );
        for program in ["nft", &new_nft()] {
            assert_eq!(words(&ours, program), words(&theirs, &new_nft()), "{program}, round {round}");
        }
        let printed = read(&ours).to_string();
        assert!(!printed.contains('[') && !printed.contains("never makes"), "{printed}");
        texts += &printed;
    }
    for shape in ["inet_service\n", "inet_service; flags interval", "_addr; flags interval", " vmap @", "dport < "] {
        assert!(texts.contains(shape), "no round has {shape:?}");
    }
}

#[test]
fn both_versions_of_nft_list_the_rules_of_egress_policy_as_they_list_their_own() {
    let (ours, theirs) = (Netns::new(), Netns::new());
    let addresses = [("192.0.2.130", 1), ("2001:db8::82", 255)]
        .map(|(it, number)| EgressAddress::new("uid", it.parse().unwrap(), number));
    let step = |to: [&str; 2], outcomes| {
        let destinations = Destinations::new(Some(to.map(|it| it.parse().unwrap()).into()), []).into();
        Step { policy: String::new(), destinations, outcomes }
    };
    let plan = Plan(vec![
        step(["203.0.113.0/24", "2001:db8:1::/48"], addresses.map(Outcome::Translate)),
        step(["10.0.0.0/8", "fd00::/8"], [Outcome::Masquerade, Outcome::KeepSource]),
        step(["0.0.0.0/0", "::/0"], [Outcome::NoAddress, Outcome::PodUnknown]),
    ]);
    let egress = EgressRules { addresses: addresses.into(), pods: [("berth0".into(), plan.into())].into() };
    // Without a tunnel no rule updates the sets of grants, so nft would not make them dynamic.
    for scope in [FULL, Scope::Pods { offload: None, tunnel: Some(TUNNEL), probes: false }] {
        let mut table = Rules { has_egress: true, ..rules(scope) }.table();
        EgressPart::add_model(&mut table, scope, &egress);
        let wanted = table.compile(&members()).unwrap();
        ours.enter(Writer::open).unwrap().commit(&Transaction::replace(&wanted)).unwrap();
        assert!(!read(&ours).to_string().contains('['), "{}", read(&ours));
        for program in ["nft", &new_nft()] {
            load_with(program, &theirs, &table);
            assert_eq!(read(&theirs).difference(&wanted), None, "{program}\n{}\n{wanted}", read(&theirs));
            assert_eq!(words(&ours, program), words(&theirs, program), "{program}");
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
