//! Tables to test with, and the versions of `nft`.

use std::env;

use berth_dataplane::nft::{self, Listing, Members, Rules, Scope, Transaction, TunnelRules, Writer};
use berth_policy::masquerade::Translation;
use berth_proto::kernel::{Element, Set};
use berth_tests::lab::{Netns, Run};
use ipnet::IpNet;

pub const TUNNEL: TunnelRules = TunnelRules { port: 4789, mark: 0x1000 };
pub const FULL: Scope = Scope::Pods { offload: Some(0x1000), tunnel: Some(TUNNEL), probes: true };

/// The path of an nft 1.1.
pub fn new_nft() -> String {
    env::var("BERTH_NEW_NFT").expect("BERTH_NEW_NFT is set, as `cargo xtask test` does")
}

/// The table as `program` lists it, without counts.
#[track_caller]
pub fn listed(netns: &Netns, program: &str) -> String {
    netns.command(program).args(["--stateless", "list", "table", "inet", "berth"]).run()
}

pub fn rules(scope: Scope) -> Rules {
    let translation = Translation { random_fully: true, to_ports: Default::default() };
    let own_addresses = ["192.0.2.11", "192.0.2.12", "2001:db8::11"].map(|it| it.parse().unwrap()).into();
    Rules { scope, translation, snat: Vec::new(), own_addresses, layout: Default::default(), has_egress: false }
}

/// A prefix, a range, an address, or else an interface's name.
pub fn element(text: &str) -> Element {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (text.parse::<IpNet>(), first.parse(), last.parse()) {
        (Ok(net), ..) => net.into(),
        (_, Ok(first), Ok(last)) => Element::Range(first, last),
        _ => Element::Name(text.into()),
    }
}

/// Has ranges that touch, and ranges at both ends of each family.
pub fn members() -> Members {
    let sets = [
        (Set::Exempt, "0.0.0.0/8 10.0.0.0-10.2.0.7 240.0.0.0/4 ::/8 fd00:99::/64 ff00::/8"),
        (Set::Local, "10.244.0.0/24 fd00:244::/64"),
        (Set::Pods, "10.244.1.0/24 10.244.2.0/24 fd00:244:0:1::/64"),
        (Set::Nodes, "192.0.2.21 2001:db8::21"),
        (Set::Claims, "192.0.2.130 192.0.2.131"),
        (Set::Uplinks, "eth0 fifteen_letters"),
    ];
    sets.into_iter().map(|(set, texts)| (set, texts.split(' ').map(element).collect())).collect()
}

#[track_caller]
pub fn read(netns: &Netns) -> Listing {
    netns.enter(nft::read).unwrap().expect("there is a table")
}

/// Makes the table with one transaction, which the kernel must accept, and returns what that did.
#[track_caller]
pub fn write(netns: &Netns, rules: &Rules, members: &Members) -> String {
    let wanted = rules.table().compile(members).unwrap();
    let transaction = match netns.enter(nft::read).unwrap() {
        Some(present) => Transaction::difference(&present, &wanted),
        None => Transaction::replace(&wanted),
    };
    netns.enter(Writer::open).unwrap().commit(&transaction).unwrap();
    assert_eq!(read(netns).difference(&wanted), None);
    transaction.to_string()
}
