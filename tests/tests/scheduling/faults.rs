//! Agents and nodes that die, lose their state or are cut off.

use std::fs;

use berth_tests::cluster::{Member, Rig, items, partition, wait_cut_off};
use berth_tests::lab::{Echo, Family, Flow, Pod, Protocol, wait_for};
use serde_json::json;

use crate::{BLOCK_CLAIMS, assert_linked, blocks, held_blocks, wait_blocks, wait_capacity};

pub fn a_restart_without_the_api_keeps_the_blocks_even_with_no_store(Rig { api, nodes: [fixed, bare], .. }: &Rig<2>) {
    let (client, server) = (fixed.add_pod(), bare.add_pod());
    assert_linked(&client, &server);
    wait_for("two claims", || held_blocks(api, "bare").len() == 2);
    let (held, routes) = (held_blocks(api, "bare"), [fixed, bare].map(Member::routes));
    let echo = Echo::start(&server, server.ip(Family::V4));
    let flow = Flow::start(&client, Protocol::Udp, echo.address);

    [fixed, bare].into_iter().for_each(|member| partition(&member.node, true));
    for loses_store in [false, true] {
        for member in [fixed, bare] {
            member.agent().kill();
            if loses_store {
                fs::remove_dir_all(member.node.state_dir()).unwrap();
            }
            member.agent().restart();
        }
        let pod = bare.add_pod();
        assert!(pod.ips().iter().all(|it| !server.ips().contains(it) && held.iter().any(|(net, _)| net.contains(it))));
        assert_linked(&client, &pod);
        bare.node.del_pod(&pod);
        assert_eq!([fixed, bare].map(Member::routes), routes, "an incomplete view removes nothing");
        let status = bare.agent().status();
        assert!(status["blocks"].as_array().unwrap().iter().all(|block| block["capacity"] == "4"), "{status}");
    }
    for member in [fixed, bare] {
        partition(&member.node, false);
        // Sooner than the watches' back-off would end.
        member.agent().restart();
        member.agent().wait_status("word from the API", |status| status["advertised"].is_number());
    }
    flow.advance(100);
    flow.stop().assert_unbroken();
    bare.node.del_pod(&server);
    fixed.node.del_pod(&client);
    wait_capacity(api, "bare", 4);
    assert_eq!(held_blocks(api, "bare"), held);
}

pub fn after_a_reboot_no_pod_starts_until_the_api_confirms_the_blocks(Rig { nodes: [_, bare], .. }: &Rig<2>) {
    partition(&bare.node, true);
    bare.agent().kill();
    bare.node.sh("ip route flush table all proto 98; ip -6 route flush table all proto 98");
    // The second start finds the routes that the first made.
    for _ in 0..2 {
        bare.agent().respawn();
        wait_for("the agent to wait", || bare.agent().get("/readyz").is_ok_and(|(_, why)| why.contains("reboot")));
        wait_for("the routes", || bare.routes().contains("unreachable"));
    }
    let pod = Pod::new();
    assert!(bare.node.cni("ADD", &pod).run().error(11).contains("after a reboot"));
    partition(&bare.node, false);
    bare.agent().restart();
    bare.node.del_pod(&bare.add_pod());
}

pub fn a_block_whose_hold_is_lost_has_its_pods_cut_off(Rig { api, nodes: [fixed, bare], .. }: &Rig<2>) {
    let pod = bare.add_pod();
    let (_, claim) = held_blocks(api, "bare").into_iter().find(|it| it.0.contains(&pod.ip(Family::V4))).unwrap();
    api.merge(&format!("{BLOCK_CLAIMS}/{claim}/status"), &json!({"status": {"holder": null}}));
    wait_cut_off(&bare.agent(), &pod);
    let (client, next) = (fixed.add_pod(), bare.add_pod());
    assert_linked(&client, &next);
    fixed.node.del_pod(&client);
    bare.node.del_pod(&next);
    wait_blocks(bare, 2);
}

pub fn a_deleted_nodes_blocks_are_freed_and_it_gives_them_up_on_return(Rig { api, nodes: [fixed, bare], .. }: &Rig<2>) {
    let stranded = bare.add_pod();
    let held = blocks(&bare.agent().status());
    bare.agent().kill();
    api.delete(&bare.object.path());
    for kind in ["ipclaims", "ipallocations"] {
        api.wait("the blocks to be freed", &format!("/apis/berth.dev/v1alpha1/{kind}"), |list| {
            !items(list).is_empty() && !list.to_string().contains("\"bare.ipv")
        });
    }
    wait_for("their routes to go", || held.iter().all(|block| !fixed.routes().contains(&block.to_string())));

    bare.register_without_pod_cidrs(api);
    bare.agent().respawn();
    wait_cut_off(&bare.agent(), &stranded);
    wait_capacity(api, "bare", 4);
    let (client, pod, held) = (fixed.add_pod(), bare.add_pod(), held_blocks(api, "bare"));
    assert!(pod.ips().iter().all(|address| held.iter().any(|(block, _)| block.contains(address))));
    assert_linked(&client, &pod);
    let refused: Vec<_> = api.agent_requests().into_iter().filter(|request| request.code == 403).collect();
    assert!(refused.iter().all(|request| !request.is_write()), "{refused:#?}");
}
