use std::collections::BTreeSet;

use berth::{
    model::{
        attachment::Key,
        explain::{Facts, Outcome, Way},
        holds::{ClaimFacts, ClaimName, Hold, NodeId},
        kernel::{Item, MAIN_TABLE, NODE_METRIC, Route},
        mesh::{Delta, Mesh},
        peers::{Plan, TunnelMode, Underlay, plan},
        placement::{Claims, Moves},
    },
    policy::explain::explain,
};

use crate::samples::parse;

fn underlay() -> Underlay {
    let to = parse("192.0.2.0/24");
    Underlay {
        mode: TunnelMode::Auto,
        addresses: vec![parse("192.0.2.1")],
        routes: vec![Route { table: MAIN_TABLE, to, metric: 0, device: Some(2), via: None, source: None }],
        tunnel: Ok(9),
        pooled: Vec::new(),
    }
}

#[test]
fn a_node_on_the_link_gets_a_direct_route() {
    let route =
        Route { device: Some(2), via: Some(parse("192.0.2.2")), ..Route::new(parse("10.0.2.0/24"), NODE_METRIC) };
    assert_eq!(
        plan(&parse("192.0.2.2=10.0.2.0/24"), &underlay()),
        Plan { items: vec![Item::Route(route)], direct: true, tunnelled: false, unreachable: None }
    );
    assert!(Item::Route(route).same_slot(&Item::Route(Route { device: None, ..route })));
    assert_eq!(Item::Route(route).to_string(), "the route to 10.0.2.0/24");
}

#[test]
fn a_missing_tunnel_is_explained_in_the_callers_words() {
    let here = Underlay { mode: TunnelMode::Never, tunnel: Err("tunnels are off".into()), ..underlay() };
    let why = plan(&parse("198.51.100.2=10.0.2.0/24"), &here).unreachable;
    assert_eq!(why.as_deref(), Some("no way to 10.0.2.0/24: tunnels are off"));
}

#[test]
fn the_meshs_items_follow_its_deltas() {
    let (mut mesh, mut delta, own) = (Mesh::default(), Delta::default(), parse("10.0.1.0/24"));
    assert!(!mesh.rebase(&[], None));
    assert!(mesh.rebase(&[own], Some(underlay())));
    let before: BTreeSet<Item> = mesh.items().copied().collect();

    mesh.set("far", Some(parse("198.51.100.2=10.0.2.0/24")), &mut delta);
    assert!(mesh.wants(&Item::Rule(own)) && delta.items[&Item::Rule(own)]);
    assert!(mesh.items().filter(|item| !before.contains(item)).eq(delta.items.keys()));
    assert_eq!(mesh.counts.tunnelled, 1);
    assert!(mesh.covers(&parse("10.0.2.128/25")) && !mesh.covers(&parse("10.0.3.0/24")));

    let grown = mesh.reblock(&[own, parse("10.0.9.0/24")], &Some(underlay())).unwrap();
    assert!(grown.items[&Item::Rule(parse("10.0.9.0/24"))]);
    mesh.reblock(&[own], &Some(underlay())).unwrap();
    mesh.set("far", None, &mut delta);
    assert_eq!(delta, Delta::default());
    assert!(mesh.items().eq(&before));
}

#[test]
fn a_held_claim_is_the_rival_of_one_with_the_same_address() {
    let name = |name: &str| ClaimName { namespace: "shop".into(), name: name.into() };
    let hold = |id: &str| Hold { node: NodeId::default(), key: Key { container_id: id.into(), ifname: "eth0".into() } };
    let net = parse("192.0.2.9/32");
    let facts = |hold| Some(ClaimFacts { version: 1, net, hold, programmed: false, masquerade: true, announce: false });
    let (mut claims, mut moves) = (Claims::default(), Moves::new());
    claims.set(&name("a"), facts(Some(hold("web"))), &mut moves);
    claims.set(&name("b"), facts(None), &mut moves);
    assert_eq!(claims.rival(&name("b")), Some((&name("a"), &hold("web"))));
    assert!(hold("").is_of_a_block() && !hold("web").is_of_a_block());
}

#[test]
fn facts_without_the_pods_insides_are_explained() {
    let destination = parse("203.0.113.7");
    let facts = Facts {
        source: parse("10.0.1.5"),
        destination,
        port: None,
        target: destination,
        sender: None,
        receiver: None,
        back: Way::Here,
        way: Way::Refused(None),
        forwarding_off: None,
        masquerade_only: false,
        table: Some(true),
        sets: Vec::new(),
        is_from_a_block: true,
        device_address: None,
        firewall: None,
        reply_firewall: None,
        rival: None,
        service: None,
        flows: Vec::new(),
        fast_path_off: None,
        notes: Vec::new(),
    };
    assert_eq!(explain(&facts, None).outcome, Outcome::Unreachable);
}
