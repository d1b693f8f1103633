//! Agents and nodes that die, lose their state or are cut off.

use std::fs;

use berth_tests::cluster::Rig;
use berth_tests::cluster::{claim_path, partition, wait_cut_off};
use berth_tests::lab::{Echo, Family, Flow, Protocol, Reply, Run, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::routes::assert_reached;
use crate::{wait_carried, wait_unheld};

pub fn a_restart_with_neither_store_nor_api_changes_nothing_and_a_release_waits_for_the_api(rig: &Rig<2>) {
    let Rig { api, nodes: [one, two], .. } = rig;
    let [own, far] = ["own", "far"].map(|name| api.add_claim(name, &json!({"className": "four"})).addr());
    let (pod, remote) = (rig.add(one, "own"), rig.add(two, "far"));
    wait_carried(api, "own", &pod.name);
    assert_reached(rig, &pod, own);
    assert_reached(rig, &remote, far);
    let server = Echo::start(&remote, far);
    let flow = Flow::start(&pod, Protocol::Udp, server.address);
    let kernel = || one.node.sh("ip route show proto 98; ip -6 route show proto 98; nft list set inet berth claims4");

    partition(&one.node, true);
    one.agent().kill();
    let before = kernel();
    fs::remove_dir_all(one.node.state_dir()).unwrap();
    one.agent().restart();
    assert_eq!(one.agent().status().attachment(&pod)["addresses"], json!([own]));
    assert_eq!(kernel(), before, "an incomplete view removes nothing");
    assert_reached(rig, &remote, far);
    partition(&one.node, false);
    one.agent().kill();
    one.agent().restart();
    // An ADD that works shows that the agent has seen every claim.
    api.add_claim("witness", &json!({"className": "four"}));
    rig.add(one, "witness");
    flow.advance(100);
    flow.stop().assert_unbroken();
    wait_carried(api, "own", &pod.name);

    partition(&one.node, true);
    one.node.del_pod(&pod);
    one.agent().wait_status("a failed release", |status| status["notices"].to_string().contains("claim default/own"));
    assert_eq!(api.get(&claim_path("own"))["status"]["holder"]["podName"], *pod.name);
    partition(&one.node, false);
    wait_unheld(api, "own");
}

pub fn a_reboot_frees_the_hold_and_keeps_the_address(rig @ Rig { api, nodes: [one, _], .. }: &Rig<2>) {
    let address = api.add_claim("reboot", &json!({"className": "four"})).addr();
    let pod = rig.add(one, "reboot");
    wait_carried(api, "reboot", &pod.name);
    one.agent().kill();
    pod.delete();
    wait_for("the veth to go", || !one.node.succeeds(&format!("ip link show {}", pod.host_interface())));
    one.agent().restart();
    wait_unheld(api, "reboot");

    // Nothing can take the address between two pods.
    assert_ne!(api.add_claim("newcomer", &json!({"className": "four"})).addr(), address);
    assert_reached(rig, &rig.add(one, "reboot"), address);
}

/// The agent dies as soon as its hold shows.
pub fn a_crash_during_an_add_leaves_no_hold_behind(rig @ Rig { api, nodes: [one, two], .. }: &Rig<2>) {
    let address = api.add_claim("crash", &json!({"className": "four"})).addr();
    let (pod, call) = rig.prepare(one, "crash");
    let plugin = call.set("waitSeconds", 0).spawn();
    api.wait("the hold", &claim_path("crash"), |claim| claim["status"]["holder"].is_object());
    one.agent().kill();
    // Whether or not the ADD got through, the runtime ends the sandbox, with the agent still away.
    Reply::of(plugin);
    one.node.del_pod(&pod);
    one.agent().restart();
    wait_unheld(api, "crash");
    assert!(!pod.succeeds("ip link show eth0"));
    assert_reached(rig, &rig.add(two, "crash"), address);
}

pub fn a_dead_node_keeps_its_hold_until_it_is_released_and_gives_it_up_on_return(rig: &Rig<2>) {
    let Rig { api, nodes: [one, two], .. } = rig;
    let addresses = ["dead", "late"].map(|name| api.add_claim(name, &json!({"className": "four"})).addr());
    let (stranded, deleted) = (rig.add(one, "dead"), rig.add(one, "late"));
    wait_carried(api, "dead", &stranded.name);
    wait_carried(api, "late", &deleted.name);
    partition(&one.node, true);
    // This pod's release cannot get out, and will come after its successor's hold.
    one.node.del_pod(&deleted);
    one.agent().signal(Signal::SIGSTOP);

    let refusal = rig.refusal(two, "dead", 101);
    assert!(refusal.contains("on node one") && refusal.contains("berth release"), "{refusal}");
    for claim in ["dead", "late"] {
        api.berth(&format!("release default/{claim}")).run();
    }
    let successors = ["dead", "late"].map(|claim| rig.add(two, claim));
    let taken = wait_carried(api, "late", &successors[1].name);

    partition(&one.node, false);
    one.agent().signal(Signal::SIGCONT);
    wait_cut_off(&one.agent(), &stranded);
    one.agent()
        .wait_status("its writes to end", |status| !status["notices"].to_string().contains("cannot write claim"));
    successors.iter().zip(addresses).for_each(|(pod, address)| assert_reached(rig, pod, address));
    assert_eq!(api.get(&claim_path("late"))["status"], taken["status"], "the late release is refused");
}

pub fn a_node_that_is_tainted_or_registers_again_loses_its_holds(rig @ Rig { api, nodes: [one, _], .. }: &Rig<2>) {
    let address = api.add_claim("lost", &json!({"className": "six"})).addr();
    let pod = rig.add(one, "lost");
    api.kubectl("taint node one node.kubernetes.io/out-of-service=nodeshutdown:NoExecute").run();
    wait_cut_off(&one.agent(), &pod);
    assert!(rig.refusal(one, "lost", 7).contains("out-of-service"));
    api.kubectl("taint node one node.kubernetes.io/out-of-service-").run();

    let pod = rig.add(one, "lost");
    one.agent().kill();
    api.delete(&one.object.path());
    one.object.create(api);
    one.agent().restart();
    wait_cut_off(&one.agent(), &pod);
    wait_unheld(api, "lost");
    let pod = rig.add(one, "lost");
    assert_eq!(pod.ip(Family::V6), address);
    assert_reached(rig, &pod, address);
}
