//! Other programs' damage is noticed, shown, repaired and counted.
//!
//! The agent's own audit comes every five minutes and these tests wait for one, so no repair here is the audit's.

use anyhow::ensure;
use berth_tests::chaos::{DRIFTS, Target, assert_connected, assert_reaches, eventually, repairs, wait_exactly};
use berth_tests::lab::{Agent, Family, Node, Pod, Status, wait_for};
use nix::sys::signal::Signal;
use serde_json::Value;

const DESCRIBE: &str = "
    ip -o link | sed -E 's/^[0-9]+: //; s/qlen [0-9]+//'
    ip -br address; ip route show table all; ip rule; ip -6 rule; ip neigh show nud permanent
    bridge fdb | grep dst || true
    cd /proc/sys/net; grep . ipv4/conf/*/forwarding ipv6/conf/all/forwarding ipv6/conf/*/disable_ipv6
";

/// Two nodes with a pod each. The first suffers.
struct Site {
    agent: Agent,
    pod: Pod,
    far_pod: Pod,
    _far_agent: Agent,
    nodes: [Node; 2],
}

impl Site {
    fn new(flags: &[&str]) -> Self {
        let nodes = Node::several();
        let [a, b] = &nodes;
        let [agent, far_agent] = [(a, b), (b, a)].map(|(own, peer)| {
            own.agent().peered(own, peer).args(["--resync-interval=3600", "--log-format=json"]).args(flags).start()
        });
        let (pod, far_pod) = (a.add_pod(), b.add_pod());
        agent.wait_hooked(&pod);
        Self { agent, pod, far_pod, _far_agent: far_agent, nodes }
    }

    fn describe(&self) -> Vec<String> {
        let text = self.nodes[0].sh(DESCRIBE) + &self.pod.sh(DESCRIBE) + &self.nodes[0].sh("nft -s list ruleset");
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    }

    fn wait_as(&self, before: &[String], what: &str) {
        eventually(|| {
            let now = self.describe();
            let changed: Vec<_> =
                now.iter().chain(before).filter(|it| !now.contains(it) || !before.contains(it)).collect();
            ensure!(changed.is_empty(), "after {what} these differ: {changed:#?}");
            Ok(())
        });
        assert_connected(&self.nodes[0], &self.pod);
        for family in Family::BOTH {
            assert_eq!(assert_reaches(&self.pod, &self.far_pod, self.far_pod.ip(family)), self.pod.ip(family));
        }
    }
}

fn since<'a>(owner: &'a Value, kind: &str) -> &'a Value {
    let conditions = owner["conditions"].as_array().unwrap();
    &conditions.iter().find(|condition| condition["type"] == kind).unwrap()["lastTransitionTime"]
}

fn each_is_repaired(target: Target, flags: &[&str]) {
    let mut site = Site::new(flags);
    for (index, drift) in DRIFTS.iter().filter(|drift| drift.target == target).enumerate() {
        // One agent would take many more for a fight.
        if index % 4 == 3 {
            site.agent.restart();
        }
        let Site { agent, pod, nodes: [node, _], .. } = &site;
        let (kernel, before, logged) = (site.describe(), agent.status(), agent.log().len());
        drift.inflict(node, pod);
        let kind = if drift.kind == "program" { "FastPath" } else { "Programmed" };
        let is_counted = |now: &Status| repairs(now, drift.kind) > repairs(&before, drift.kind);
        agent.wait_status(&format!("the repair of: {}", drift.name), is_counted);
        site.wait_as(&kernel, drift.name);
        let after = agent.wait_status("all to be well", |now| now.condition(kind).0 == "True");

        assert_ne!(since(&after, kind), since(&before, kind), "{}: {kind} never turned False", drift.name);
        assert_eq!(since(&after, "Allocated"), since(&before, "Allocated"));
        if drift.concerns_one_pod() && kind == "Programmed" {
            assert_ne!(since(after.attachment(pod), kind), since(before.attachment(pod), kind), "{}", drift.name);
        }
        let log = agent.log();
        let mut lines = log[logged..].lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let tells = |line: Value| line["condition"] == kind && line["status"] == false && line["message"] != "";
        assert!(lines.any(tells), "{}: the log gives no reason", drift.name);
    }
}

#[test]
fn a_veth_and_its_routes_neighbours_sysctls_and_programs_are_repaired() {
    each_is_repaired(Target::Veth, &["--tunnel=always"]);
}

#[test]
fn routes_rules_and_entries_for_other_nodes_are_repaired() {
    each_is_repaired(Target::Routes, &["--tunnel=always"]);
}

#[test]
fn the_tunnel_is_repaired() {
    each_is_repaired(Target::Tunnel, &["--tunnel=always"]);
}

#[test]
fn forwarding_is_turned_on_again() {
    each_is_repaired(Target::Forwarding, &["--tunnel=always"]);
}

#[test]
fn a_deleted_clsact_qdisc_comes_back_with_its_programs() {
    let site = Site::new(&["--fast-path-hook=clsact"]);
    for (device, count) in [site.pod.host_interface(), "eth0"].into_iter().zip(1..) {
        site.nodes[0].sh(&format!("tc qdisc del dev {device} clsact"));
        site.agent.wait_status("the repair", |status| repairs(status, "program") >= count);
        for side in ["ingress", "egress"] {
            assert!(site.nodes[0].sh(&format!("tc filter show dev {device} {side}")).contains("berth"));
        }
    }
}

#[test]
fn direct_routes_return_after_a_network_manager_resets_the_uplink() {
    let site = Site::new(&[]);
    let before = site.describe();
    for reset in ["link set eth0 down\nlink set eth0 up", "address flush dev eth0 scope global"] {
        site.nodes[0].ip_batch(&format!(
            "{reset}
             address replace 192.0.2.11/24 dev eth0
             address replace 2001:db8::11/64 dev eth0 nodad
             route replace default via 192.0.2.1
             route replace default via 2001:db8::1"
        ));
        site.wait_as(&before, reset);
    }
}

#[test]
fn damage_done_while_the_agent_was_down_is_repaired_at_its_start() {
    let mut site = Site::new(&["--tunnel=always"]);
    let before = site.describe();
    site.agent.kill();
    let node = &site.nodes[0];
    node.sh(&format!("ip link set {} down alias other; ip link del vx-berth", site.pod.host_interface()));
    node.sh("ip route flush proto 98; nft flush ruleset; echo 0 > /proc/sys/net/ipv4/ip_forward");
    site.agent.restart();
    site.wait_as(&before, "a restart");
}

#[test]
fn lost_notifications_force_a_full_resync() {
    let mut site = Site::new(&[]);
    let before = site.describe();
    site.agent.signal(Signal::SIGSTOP);
    let flood = "route add blackhole 198.18.0.0/24 table 7\nroute del blackhole 198.18.0.0/24 table 7\n".repeat(5000);
    // The queue is full by now, so nothing tells the agent of these.
    site.nodes[0].ip_batch(&format!("{flood}route del 10.244.2.0/24\nroute del fd00:244:1::101"));
    site.agent.signal(Signal::SIGCONT);
    site.agent.wait_status("a resync", |status| repairs(status, "resync") > 0);
    site.wait_as(&before, "the flood");
}

#[test]
fn a_fight_backs_off_is_reported_and_holds_up_no_other_pod() {
    let node = Node::new();
    let agent = node.agent().start();
    let (victim, bystander) = (node.add_pod(), node.add_pod());
    let mut status = agent.status();
    wait_for("the agent to back off", || {
        node.succeeds("ip route del 10.244.1.17");
        status = agent.status();
        status.condition("Programmed") == ("False", "Contested")
    });
    assert!(status.message("Programmed").contains("the route to 10.244.1.17"), "{status}");
    assert!(status["events"].to_string().contains("Contested") && repairs(&status, "route") < 20, "{status}");
    node.sh("ip route del 10.244.1.18");
    assert_connected(&node, &bystander);
    wait_exactly(&node, &agent, [&victim, &bystander, &node.add_pod()]);
    assert_connected(&node, &victim);
}
