//! Addresses come back when their pods go, never before, and clean.

use std::fs::File;

use berth_tests::chaos::{addresses, assert_connected, wait_exactly};
use berth_tests::lab::{Agent, Connection, Echo, Family, Node, Pod, Protocol};
use nix::sys::signal::Signal;

#[test]
fn a_pod_whose_namespace_or_link_goes_without_a_del_is_collected() {
    let node = Node::new();
    let agent = node.agent().start();
    let [stayer, vanished, cut_outside, cut_inside] = [(); 4].map(|()| node.add_pod());
    vanished.delete();
    node.sh(&format!("ip link del {}", cut_outside.host_interface()));
    cut_inside.sh("ip link del eth0");
    let status = wait_exactly(&node, &agent, [&stayer]);
    assert!(status["events"].to_string().contains("LinkGone"), "{status}");
    node.del_pod(&vanished);
    assert_connected(&node, &stayer);
}

#[test]
fn after_a_reboot_every_address_is_free_again() {
    let (before, after) = (Node::new(), Node::new());
    let launch = |node: &Node| {
        node.agent().blocks(&["10.244.1.0/30"]).args([format!("--state-dir={}", before.state_dir().display())]).start()
    };
    let agent = launch(&before);
    let _pods = [before.add_pod(), before.add_pod()];
    drop(agent);
    // The same disk under a kernel that knows nothing.
    let agent = launch(&after);
    let pods = [after.add_pod(), after.add_pod()];
    wait_exactly(&after, &agent, &pods);
    assert_connected(&after, &pods[0]);
}

#[test]
fn a_live_pod_is_kept_when_its_namespace_loses_its_path() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let pod = node.add_pod();
    let server = Echo::start(&node.outside, Family::V4.masqueraded());
    let connection = Connection::open(&pod, Protocol::Tcp, server.address).unwrap();
    let process = File::open(pod.path()).unwrap();
    pod.delete();
    node.cni("CHECK", &pod).run().ok();
    agent.restart();
    wait_exactly(&node, &agent, [&pod]);
    connection.round_trips(10, 64).unwrap();
    drop((connection, process));
    wait_exactly(&node, &agent, []);
}

#[test]
fn a_live_pod_keeps_its_address_when_either_end_of_its_veth_is_renamed() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let (inside, outside) = (node.add_pod(), node.add_pod());
    // Kernels before 6.2 rename only a link that is down, which the agent would undo at once.
    agent.signal(Signal::SIGSTOP);
    inside.ip_batch("link set eth0 down\nlink set eth0 name tap0");
    node.ip_batch(&format!("link set {0} down\nlink set {0} name renamed", outside.host_interface()));
    agent.signal(Signal::SIGCONT);
    for restart in [false, true] {
        if restart {
            agent.restart();
        }
        for pod in [&inside, &outside] {
            node.cni("CHECK", pod).run();
            node.cni("ADD", &Pod::new()).cni_arg(&format!("IP={}", pod.ip(Family::V4))).run().error(101);
        }
    }
    assert_connected(&node, &outside);
}

#[test]
fn a_late_del_for_an_earlier_pod_of_the_same_name_leaves_its_successor_alone() {
    let node = Node::new();
    let agent = node.agent().start();
    let earlier = node.add_pod();
    node.del_pod(&earlier);
    let mut successor = Pod { id: "successor".into(), ..earlier.clone() };
    successor.result = node.cni("ADD", &successor).cni_arg("IP=10.244.1.17,fd00:244:1::101").run().ok();
    node.del_pod(&earlier);
    node.cni("CHECK", &earlier).run().error(3);
    wait_exactly(&node, &agent, [&successor]);
    assert_connected(&node, &successor);
}

#[test]
fn unused_addresses_go_first_and_then_the_longest_free_across_restarts() {
    let node = Node::new();
    let mut agent = node.agent().blocks(&["10.244.1.0/29"]).start();
    let pods = [(); 4].map(|()| node.add_pod());
    for index in [2, 0, 3] {
        node.del_pod(&pods[index]);
    }
    let mut later = Vec::new();
    for host in [5, 6, 3, 1, 4] {
        agent.kill();
        agent.restart();
        let pod = node.add_pod();
        assert_eq!(addresses(&pod, "eth0")[0].to_string(), format!("10.244.1.{host}"));
        later.push(pod);
    }
}

fn conntrack_is_clean_for_the_next_holder(remove: impl Fn(&Node, &mut Agent, &Pod)) {
    let node = Node::new();
    let mut agent = node.agent().start();
    let (pod, bystander, next) = (node.add_pod(), node.add_pod(), Pod::new());
    for family in Family::BOTH {
        for user in [&pod, &bystander] {
            let (far, near) = (Echo::start(&node.outside, family.masqueraded()), Echo::start(user, user.ip(family)));
            Connection::open(user, Protocol::Udp, far.address).unwrap();
            Connection::open(&node.outside, Protocol::Udp, near.address).unwrap();
        }
    }
    let entries = |pod: &Pod| {
        let table = node.sh("conntrack -L -p udp; conntrack -L -p udp -f ipv6");
        pod.ips().into_iter().map(|address| table.contains(&format!("={address} "))).collect::<Vec<_>>()
    };
    assert_eq!(entries(&pod), [true, true]);
    remove(&node, &mut agent, &pod);
    node.cni("ADD", &next).cni_arg("IP=10.244.1.17,fd00:244:1::101").run().ok();
    assert_eq!([entries(&pod), entries(&bystander)], [[false, false], [true, true]]);
}

#[test]
fn old_conntrack_entries_are_gone_before_an_address_is_used_again() {
    conntrack_is_clean_for_the_next_holder(|node, _, pod| node.del_pod(pod));
}

#[test]
fn old_conntrack_entries_are_gone_even_if_the_agent_died_after_the_del() {
    conntrack_is_clean_for_the_next_holder(|node, agent, pod| {
        node.del_pod(pod);
        agent.kill();
        agent.restart();
    });
}
