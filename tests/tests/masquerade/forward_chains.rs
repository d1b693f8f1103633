//! Firewalls that drop forwarded packets by default.

use berth_tests::lab::Status;
use berth_tests::masquerade::{Mode, Site};

fn notices(status: &Status) -> Vec<&str> {
    status["notices"].as_array().into_iter().flatten().filter_map(|notice| notice.as_str()).collect()
}

#[test]
fn each_dropping_chain_is_named_with_a_cure_that_works() {
    let site = Site::new(Mode::Full);
    let programs = ["iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"];
    let shell =
        |script: &str| site.node.sh(&format!("export XTABLES_LOCKFILE={}/lock; {script}", site.node.dir.display()));
    for program in programs {
        shell(&format!("{program} -P FORWARD DROP"));
    }
    site.node.nft(
        "table inet wall { chain gate { type filter hook forward priority 0; policy drop; }; }
         table inet asleep { flags dormant; chain gate { type filter hook forward priority 0; policy drop; }; }
         table inet open { chain gate { type filter hook forward priority 0; policy accept; }; }",
    );
    let names = [&programs[..], &["inet wall gate"]].concat();
    let status = site.agent.wait_status("a notice for each chain", |status| {
        names.iter().all(|name| notices(status).iter().any(|notice| notice.contains(name)))
    });
    let cures: Vec<_> = notices(&status).into_iter().filter(|notice| notice.contains("let pods through")).collect();
    assert_eq!(cures.len(), names.len(), "{cures:?}");

    for notice in cures {
        shell(notice.split('`').nth(1).unwrap());
    }
    assert!(site.has_usual_policy());
    site.agent.wait_status("the notices to go", |status| !notices(status).concat().contains("let pods through"));
}
