//! `--export-table`, read by BIRD on one node and by FRR on the other, with a client beyond their router.

use std::collections::BTreeSet;
use std::time::Instant;

use berth_tests::cluster::{Member, Rig, claim_path, partition};
use berth_tests::lab::{Family, Netns, Node, Pod, Run, binary, reach, wait_for};
use berth_tests::scenarios;
use ipnet::IpNet;
use serde_json::json;

use crate::bgp::Speaker;
use crate::{SETTINGS, add_block_classes, add_pool, held_blocks, wait_blocks};

scenarios! {
    routers_learn_where_addresses_are(set_up) {
        in_turn {
            a_new_block_is_reached_and_leaves_before_it_is_given_back,
            a_claim_is_followed_to_another_node,
            a_pod_that_ends_under_a_dead_agent_takes_its_routes_with_it,
            a_restart_without_the_api_withdraws_nothing_and_a_flush_is_repaired,
            after_a_reboot_blocks_wait_for_the_api,
            a_table_that_a_rule_uses_gets_no_blocks,
            a_dead_nodes_routes_are_withdrawn,
        }
    }
}

struct Network {
    _speakers: [Speaker; 3],
    client: Netns,
    rig: Rig<2>,
}

fn set_up() -> Network {
    let rig = Rig::start().with_controller().with_agents(["bird", "frr"], |_, _, launch| {
        SETTINGS.iter().fold(launch, |launch, (key, value)| launch.env(key, value)).args(["--export-table=100"]).spawn()
    });
    let (router, client) = (&rig.nodes[0].node.outside, Netns::new());
    router.ip_batch(&format!(
        "link add far type veth peer name eth0 netns {}
         address add 198.18.0.1/24 dev far
         address add 2001:db8:f::1/64 dev far
         link set far up",
        client.name()
    ));
    client.ip_batch(
        "address add 198.18.0.2/24 dev eth0
         address add 2001:db8:f::2/64 dev eth0
         link set eth0 up
         route add default via 198.18.0.1
         route add default via 2001:db8:f::1",
    );
    let _speakers = [Speaker::router(router), Speaker::bird(&rig.nodes[0].node), Speaker::frr(&rig.nodes[1].node)];
    add_block_classes(&rig);
    add_pool(&rig, "four", "10.244.100.0/24", &json!({}));
    rig.add_class("fixed4", "10.200.0.0/24", json!({}));
    rig.add_class("fixed6", "fd00:200::/112", json!({}));
    rig.add_class("wide", "10.201.0.0/24", json!({"prefixLength": 28}));
    rig.nodes.iter().for_each(|member| member.register_without_pod_cidrs(&rig));
    for member in &rig.nodes {
        wait_announced(member, &wait_blocks(member, 2));
    }
    Network { _speakers, client, rig }
}

/// The destinations of the routes that `ip route show` picks.
fn destinations(netns: &Netns, selector: impl Fn(Family) -> String) -> BTreeSet<IpNet> {
    let show = |family: Family| format!("ip {} route show {} || true", family.pick("-4", "-6"), selector(family));
    let listing = netns.sh(&Family::BOTH.map(show).join("\n"));
    let net = |word: &str| word.parse().or_else(|_| word.parse::<std::net::IpAddr>().map(IpNet::from)).ok();
    listing.lines().filter_map(|line| line.split_whitespace().find_map(net)).collect()
}

fn exported(node: &Node) -> BTreeSet<IpNet> {
    destinations(node, |_| "table 100".into())
}

/// What the router sends to the node.
fn learnt(node: &Node) -> BTreeSet<IpNet> {
    destinations(&node.outside, |family| format!("proto bird via {}", node.ip(family)))
}

/// Waits until the table and the router have exactly these.
#[track_caller]
fn wait_announced(Member { node, .. }: &Member, nets: &[IpNet]) {
    let nets: BTreeSet<_> = nets.iter().copied().collect();
    wait_for(&format!("the table to have {nets:?}"), || exported(node) == nets);
    wait_for(&format!("the router to learn {nets:?}"), || learnt(node) == nets);
}

/// Makes claims of both families and of a prefix. Returns their names and what they got.
fn add_claims(rig: &Rig<2>, name: &str) -> (String, Vec<IpNet>) {
    let claims = ["fixed4", "fixed6", "wide"].map(|class| (format!("{name}-{class}"), json!({"className": class})));
    let nets = claims.iter().map(|(name, spec)| rig.add_claim(name, spec)).collect();
    (claims.map(|(name, _)| name).join(","), nets)
}

fn wait_unheld(rig: &Rig<2>, claims: &str) {
    for claim in claims.split(',') {
        rig.wait("the hold to end", &claim_path(claim), |claim| claim["status"]["holder"].is_null());
    }
}

fn a_new_block_is_reached_and_leaves_before_it_is_given_back(Network { rig, client, .. }: &Network) {
    for member in &rig.nodes {
        let pods: Vec<Pod> = (0..5).map(|_| member.add_pod()).collect();
        let grown = wait_blocks(member, 4);
        wait_announced(member, &grown);
        pods[4].ips().into_iter().for_each(|address| _ = reach(client, &pods[4], address));

        pods.iter().for_each(|pod| member.node.del_pod(pod));
        wait_for("the blocks to go back", || {
            let held: BTreeSet<_> = held_blocks(rig, &member.object.name).into_iter().map(|(net, _)| net).collect();
            assert!(exported(&member.node).is_subset(&held));
            held.len() == 2
        });
        wait_announced(member, &wait_blocks(member, 2));
    }
}

fn a_claim_is_followed_to_another_node(Network { rig, client, .. }: &Network) {
    let (claims, nets) = add_claims(rig, "moving");
    for member in rig.nodes.iter().cycle().take(4) {
        let (blocks, pod, started) = (wait_blocks(member, 2), rig.add(member, &claims), Instant::now());
        wait_announced(member, &[&blocks[..], &nets].concat());
        println!("the router followed the claims to {} in {:?}", member.object.name, started.elapsed());
        pod.ips().into_iter().for_each(|address| _ = reach(client, &pod, address));
        assert_eq!(member.agent().status()["repairs"], json!({}));

        member.node.del_pod(&pod);
        assert_eq!(exported(&member.node), blocks.iter().copied().collect());
        wait_announced(member, &blocks);
    }
}

fn a_pod_that_ends_under_a_dead_agent_takes_its_routes_with_it(Network { rig, .. }: &Network) {
    let (claims, nets) = add_claims(rig, "orphan");
    for member in &rig.nodes {
        let (blocks, pod) = (wait_blocks(member, 2), rig.add(member, &claims));
        wait_announced(member, &[&blocks[..], &nets].concat());
        member.agent().kill();
        pod.ip_batch("link del eth0");
        wait_announced(member, &blocks);
        member.agent().restart();
        wait_unheld(rig, &claims);
    }
}

fn a_restart_without_the_api_withdraws_nothing_and_a_flush_is_repaired(Network { rig, .. }: &Network) {
    let ((claims, nets), member) = (add_claims(rig, "lasting"), &rig.nodes[0]);
    let (blocks, pod) = (wait_blocks(member, 2), rig.add(member, &claims));
    let all = [&blocks[..], &nets].concat();
    wait_announced(member, &all);
    // The agent's own routes have no MTU, so one that was removed and made again would lose it.
    let routes = || member.node.sh("ip route show table 100");
    member.node.sh("ip route show table 100 | while read -r it; do ip route change $it table 100 mtu 1400; done");
    let before = routes();
    for is_cut in [true, false] {
        partition(&member.node, is_cut);
        member.agent().restart();
        member.agent().wait_condition("Programmed", "True", "InSync");
        assert_eq!(routes(), before);
    }

    member.node.sh("ip route flush table 100; ip -6 route flush table 100");
    wait_announced(member, &all);
    member.node.del_pod(&pod);
    wait_unheld(rig, &claims);
}

fn after_a_reboot_blocks_wait_for_the_api(Network { rig, .. }: &Network) {
    let member = &rig.nodes[0];
    let blocks = wait_blocks(member, 2);
    partition(&member.node, true);
    member.agent().kill();
    member.node.sh("ip route flush table all proto 98; ip -6 route flush table all proto 98");
    member.agent().respawn();
    wait_for("the blocks' routes", || blocks.iter().all(|it| member.routes().contains(&format!("unreachable {it}"))));
    wait_for("the agent to wait", || member.agent().get("/readyz").is_ok_and(|(_, why)| why.contains("reboot")));
    wait_announced(member, &[]);
    partition(&member.node, false);
    // Sooner than the watches' back-off would end.
    member.agent().restart();
    wait_announced(member, &blocks);
}

fn a_table_that_a_rule_uses_gets_no_blocks(Network { rig, .. }: &Network) {
    let member = &rig.nodes[0];
    let (blocks, is_named) = (wait_blocks(member, 2), "the routing rule 200 uses table 100");
    member.node.ip_batch("rule add priority 200 table 100");
    member.agent().wait_status("a notice", |status| status["notices"].to_string().contains(is_named));
    wait_announced(member, &[]);
    member.node.ip_batch("rule del priority 200");
    member.agent().wait_status("no notice", |status| !status["notices"].to_string().contains(is_named));
    wait_announced(member, &blocks);
}

/// The router's link stays up, and BGP's own timer outlasts the wait, so this shows BFD.
fn a_dead_nodes_routes_are_withdrawn(Network { rig, .. }: &Network) {
    rig.nodes.iter().for_each(|member| wait_announced(member, &wait_blocks(member, 2)));
    rig.nodes[0].node.outside.ip_batch("link set port1 nomaster\nlink set port2 nomaster");
    wait_for("the router to give them up", || rig.nodes.iter().all(|member| learnt(&member.node).is_empty()));
}

#[test]
fn the_table_follows_the_flag_and_goes_with_a_cleanup() {
    let node = Node::new();
    let tables = || destinations(&node, |_| "table all metric 4098".into());
    let blocks = BTreeSet::from(Family::BOTH.map(|family| node.block(family)));
    for (flags, table) in [
        ("--export-table=100", 100),
        ("--export-table=70000", 70000),
        ("--export-table=100 --prepare-rollback", 0),
        ("--export-table=100", 100),
        ("--tunnel=auto", 0),
        ("--export-table=100 --route-protocol=150", 100),
    ] {
        let _agent = node.agent().args(flags.split(' ')).start();
        wait_for(flags, || {
            let lines = node.sh("ip route show table all").matches("metric 4098").count();
            let found = destinations(&node, |_| format!("table {table} metric 4098"));
            if table == 0 { lines == 0 } else { lines == 2 && found == blocks }
        });
    }
    assert_eq!(tables(), blocks);
    let folders = ["cni-bin-dir", "cni-conf-dir"].map(|flag| (flag, node.dir.join(flag)));
    let places = [("socket", node.socket()), ("state-dir", node.state_dir()), ("bpffs", node.bpffs())];
    let flags = places.iter().chain(&folders).map(|(flag, path)| format!("--{flag}={}", path.display()));
    node.command(binary("berth")).args(["cleanup", "--yes"]).args(flags).run();
    assert_eq!(tables(), BTreeSet::new());

    for table in ["0", "254", "48711", "main", "-1"] {
        let refusal = node.command(binary("berth")).args(["agent", &format!("--export-table={table}")]).attempt(b"");
        assert!(String::from_utf8_lossy(&refusal.stderr).contains("give the number of a routing table"), "{table}");
    }
}
