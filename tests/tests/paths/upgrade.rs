//! From the last release to this one under traffic, and back.

use std::net::SocketAddr;

use berth_tests::lab::{Connection, Echo, Family, Flow, Launch, Node, Protocol, released, wait_for, wait_reached};
use serde_json::json;

use crate::changes::{assert_alive, open_all};
use crate::matrix::{Client, Path, Target, assert_every_path_works};
use crate::setting::{Setting, Transport};
use crate::site::{Backend, Cluster, NODES, PORT, Site};

/// The last release breaks the other paths.
fn has_always_worked(path: &Path, transport: Transport) -> bool {
    match (transport, path.client, path.target) {
        (_, Client::Outside, Target::Claimed) => false,
        (Transport::Direct, ..) => true,
        (_, Client::Pod | Client::ClaimedPod, target) => {
            matches!(target, Target::Claimed | Target::Direct(Backend::Pod(_)) | Target::ClusterIp(Backend::Pod(_)))
        }
        _ => false,
    }
}

/// Every route, rule and next hop, without the lifetimes and cached entries that change by themselves.
fn routing(node: &Node) -> Vec<String> {
    let listing = node.sh("ip -d route show table all; ip -d rule; ip -6 -d rule; ip nexthop");
    let mut lines: Vec<_> = listing.lines().filter(|line| !line.contains("table local")).map(String::from).collect();
    lines.sort();
    lines
}

/// Replaces each agent in turn. UDP shows any lost packet, and the open connections any reset.
fn roll(
    site: &mut Site,
    what: &str,
    connections: &[(Path, Connection)],
    flows: &[Flow],
    adjust: impl Fn(Launch) -> Launch,
) {
    for node in NODES {
        site.replace_agent(node, site.setting.tunnel(node), &adjust);
        flows.iter().for_each(|flow| flow.advance(20));
        assert_alive(&format!("after node {node}'s {what}"), connections);
    }
}

fn upgrade_and_roll_back(transport: Transport) {
    let cluster = Cluster::start_with(&released("berth.yaml"));
    let mut site = Site::of_release(&cluster, Setting::strict(transport), released);
    let before = site.members.each_ref().map(|member| routing(&member.host));
    let connections = open_all(&site, |path| has_always_worked(path, transport));
    let servers = Family::BOTH.map(|family| Echo::start(site.outside(), family.masqueraded()));
    let mut targets: Vec<SocketAddr> = servers.iter().map(|server| server.address).collect();
    for family in Family::BOTH {
        targets.extend([(site.claimant.ip(family), PORT).into(), Backend::Pod(2).cluster_ip(false, family)]);
    }
    let flows: Vec<Flow> = targets.iter().map(|target| Flow::start(&site.client, Protocol::Udp, *target)).collect();
    let old = |launch: Launch| launch.program(released("berth"));

    roll(&mut site, "upgrade", &connections, &flows, |launch| launch);
    assert_every_path_works(&site);
    for member in &site.members {
        assert_eq!(member.agent.status()["repairs"], json!({}), "an upgrade is no repair");
        // The old manifest refuses one annotation. Any other refusal would have a notice of its own.
        member.agent.wait_status("word of the missing right, and of no other", |status| {
            let notices = status["notices"].as_array().unwrap();
            notices.len() == 1
                && notices[0].as_str().unwrap().contains("cannot annotate the Node with berth.dev/node-network")
        });
        let status = member.agent.wait_status("word of the rights for network policy", |status| {
            ["networkpolicies.networking.k8s.io", "clusternetworkpolicies"]
                .iter()
                .all(|it| status.message("NetworkPolicy").contains(it))
        });
        assert_eq!([status.condition("NetworkPolicy").1, status.condition("APIConnected").0], ["Forbidden", "True"]);
        let status = member.agent.wait_condition("EgressPolicy", "False", "Forbidden");
        assert!(status.message("EgressPolicy").contains("egresspolicies.berth.dev"), "{status}");
        let left = || {
            routing(&member.host).into_iter().filter(|line| line.contains("proto ripng") || line.contains("proto 190"))
        };
        assert_eq!(left().collect::<Vec<_>>(), [""; 0]);
    }

    roll(&mut site, "preparation", &connections, &flows, |launch| launch.args(["--prepare-rollback"]));
    roll(&mut site, "rollback", &connections, &flows, old);
    for (member, before) in site.members.iter().zip(&before) {
        wait_for("the last release's routes and no others", || routing(&member.host) == *before);
    }

    roll(&mut site, "second upgrade", &connections, &flows, |launch| launch);
    roll(&mut site, "plain rollback", &connections, &flows, old);
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());

    let host = &site.members[0].host;
    let pod = host.add_pod_with(|call| call.program(released("berth-cni")));
    targets.into_iter().for_each(|target| _ = wait_reached(&pod, target));
    host.del_pod(&site.client);
    let refused = cluster.api.agent_requests().into_iter().filter(|request| request.code == 403);
    let lists = ["networkpolicies", "customresourcedefinitions", "egresspolicies"].map(|resource| ("list", resource));
    let named = [&lists[..], &[("patch", "nodes")]].concat();
    let others: Vec<_> = refused.filter(|it| !named.contains(&(&it.verb, &it.resource))).collect();
    assert!(others.is_empty(), "the old manifest lacks a right that no agent names: {others:?}");
}

#[test]
fn direct_nodes_are_upgraded_and_rolled_back_with_no_lost_packet() {
    upgrade_and_roll_back(Transport::Direct);
}

#[test]
fn tunnelled_nodes_are_upgraded_and_rolled_back_with_no_lost_packet() {
    upgrade_and_roll_back(Transport::Routed);
}
