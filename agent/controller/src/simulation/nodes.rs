//! Nodes that come and go, their agents' blocks, their taints, and gated pods.

use std::collections::BTreeMap;

use berth_api::{
    crd::OUT_OF_SERVICE,
    names::{FULL_TAINT, IP_RESOURCE, IS_NODE_BLOCK_CLASS, NODE_BLOCK, NODE_BLOCK_NAMESPACE, RESERVE_FIRST},
};
use berth_proto::annotations::CLASS;
use jiff::SignedDuration;
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use super::support::{ALL, NOW, bound, cluster, count, create, start};
use crate::testing::{ApiServer, Kind, Object};

const WATCHED: [Kind; 7] =
    [Kind::Class, Kind::Pool, Kind::Claim, Kind::Allocation, Kind::Mirror, Kind::Node, Kind::Pod];
/// Each is also the name of its one node.
const RACKS: [&str; 2] = ["0", "1"];

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn racked_cluster() -> ApiServer {
    let mut server = cluster();
    let marked = json!({"annotations": {IS_NODE_BLOCK_CLASS: "true"}});
    let spec = json!({"ipFamily": "IPv4", "prefixLength": 29, "reclaimPolicy": "Retain"});
    server.create(&Kind::Class.key("", "blocks"), json!({"metadata": marked, "spec": spec}));
    for rack in RACKS {
        let spec = json!({"cidr": format!("10.2.{rack}.0/28"), "classNames": ["blocks"], "scope": {"rack": rack}});
        create(&mut server, Kind::Pool, rack, &spec);
    }
    assert!(start(&server).settle(&mut server, NOW));
    server
}

/// What the world outside the controllers knows to be true.
#[derive(Default)]
struct Truth {
    /// The blocks that each node serves, by node and claim.
    served: BTreeMap<(&'static str, String), Value>,
    /// How many taints others have given each node.
    taints: BTreeMap<&'static str, usize>,
}

impl Truth {
    /// One step of a node's life, or of its agent's with one of its two blocks.
    fn act(&mut self, server: &mut ApiServer, what: u8, which: usize) {
        let rack = RACKS[which % 2];
        let key = Kind::Node.key("", rack);
        let Some(uid) = server.get(&key).map(|node| node["metadata"]["uid"].clone()) else {
            server.create(&key, json!({"metadata": {"labels": {"rack": rack}}}));
            return;
        };
        let name = format!("{}-{}", uid.as_str().unwrap(), which / 2 % 2);
        let claim = Kind::Claim.key(NODE_BLOCK_NAMESPACE, &name);
        match what {
            0 if which < 20 => {
                server.delete(&key);
                self.served.retain(|(node, _), _| *node != rack);
                self.taints.remove(rack);
            }
            0 => _ = server.edit(&key, |node| {
                let taint = json!({"key": OUT_OF_SERVICE, "effect": "NoExecute"});
                node["spec"]["taints"] = list(&node["spec"]["taints"]).cloned().chain([taint]).collect();
                *self.taints.entry(rack).or_default() += 1;
            }),
            1 => _ = server.edit(&key, |node| node["status"]["capacity"][IP_RESOURCE] = (which / 2 % 2).to_string().into()),
            2 if self.served.remove(&(rack, name.clone())).is_some() => {
                server.edit(&claim, |claim| claim["status"]["holder"] = Value::Null);
                server.delete(&claim);
            }
            _ if server.get(&claim).is_none() => {
                let metadata = json!({
                    "labels": {NODE_BLOCK: uid},
                    "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": rack, "uid": uid}],
                });
                server.create(&claim, json!({"metadata": metadata, "spec": {"className": "blocks"}}));
            }
            _ => _ = server.edit(&claim, |claim| {
                if claim["status"]["address"].is_string() && claim["metadata"]["deletionTimestamp"].is_null() {
                    claim["status"]["holder"] =
                        json!({"nodeName": rack, "nodeUID": uid, "containerID": "", "ifname": "", "podName": "", "podUID": ""});
                    self.served.insert((rack, name), claim["status"]["address"].clone());
                }
            }),
        }
    }

    fn check(&self, server: &ApiServer) {
        for ((rack, name), address) in &self.served {
            let claim = server.get(&Kind::Claim.key(NODE_BLOCK_NAMESPACE, name)).unwrap();
            assert!(claim["status"]["holder"]["nodeName"] == *rack && claim["metadata"]["deletionTimestamp"].is_null());
            assert!(address.as_str().unwrap().starts_with(&format!("10.2.{rack}.")));
            assert_eq!(bound(server).filter(|(_, _, other)| address == other).count(), 1, "{address} is doubled");
        }
        for (rack, expected) in &self.taints {
            let taints = list(&server.get(&Kind::Node.key("", rack)).unwrap()["spec"]["taints"]);
            assert_eq!(taints.filter(|taint| taint["key"] == OUT_OF_SERVICE).count(), *expected, "a taint was lost");
        }
        for pod in server.all(Kind::Pod).filter(|pod| pod["spec"]["schedulingGates"][0].is_null()) {
            let is_own = |claim: &&Object| claim["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"];
            let rack = &server.all(Kind::Claim).find(is_own).unwrap()["status"]["scope"]["rack"];
            let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
            assert_eq!(
                required["nodeSelectorTerms"][0]["matchExpressions"][0]["values"],
                json!([rack.as_str().unwrap()])
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..berth_proto::seeded() })]

    #[test]
    fn no_order_of_events_takes_a_live_block_loses_a_taint_or_frees_a_pod_too_soon(
        events in vec((0..60_u8, 0..2_usize, 0..84_usize), 900),
    ) {
        let (mut server, mut truth) = (racked_cluster(), Truth::default());
        let mut controllers = [start(&server), start(&server)];
        // Each plan is a minute later, so no taint dwells.
        let mut minutes = (1..).map(|minute| NOW + SignedDuration::from_mins(minute));
        for (what, who, which) in events {
            let controller = &mut controllers[who];
            match what {
                0..=5 => truth.act(&mut server, what, which),
                6 if which < 20 => {
                    let metadata = json!({"annotations": {CLASS: "carved"}});
                    let spec = json!({"schedulingGates": [{"name": RESERVE_FIRST}]});
                    let pod = Kind::Pod.key("n", &format!("p{}", which % 2));
                    server.create(&pod, json!({"metadata": metadata, "spec": spec}));
                }
                7 if which < 10 => controller.crash(&server),
                // One controller's view of the Nodes is far behind that of their claims.
                8..=26 if who == 1 && WATCHED[which % WATCHED.len()] == Kind::Node => {}
                6..=26 => controller.watch(&server, WATCHED[which % WATCHED.len()], ALL),
                _ if controller.pending() == 0 => controller.plan(minutes.next().unwrap()),
                _ => controller.advance(&mut server, which),
            }
            truth.check(&server);
        }
        (0..RACKS.len()).for_each(|rack| truth.act(&mut server, 1, rack));
        // Twice, since the first round may add a taint that is already due to go.
        for who in [0, 1, 0, 1] {
            prop_assert!(controllers[who].settle(&mut server, minutes.next().unwrap()));
        }
        truth.check(&server);
        let is_live = |uid: &Value| server.all(Kind::Node).any(|node| node["metadata"]["uid"] == *uid);
        let blocks: Vec<_> = server.all(Kind::Claim).filter(|claim| claim["spec"]["className"] == "blocks").collect();
        prop_assert!(blocks.iter().all(|it| is_live(&it["metadata"]["labels"][NODE_BLOCK]) && it["status"]["shared"] == true));
        prop_assert_eq!(count(&server, Kind::Allocation, |it| it["spec"]["className"] == "blocks"), blocks.len());
        for node in server.all(Kind::Node) {
            let is_tainted = list(&node["spec"]["taints"]).any(|taint| taint["key"] == FULL_TAINT);
            prop_assert_eq!(is_tainted, node["status"]["capacity"][IP_RESOURCE] == "0");
        }
        prop_assert!(server.all(Kind::Pod).all(|pod| pod["spec"]["schedulingGates"][0].is_null()));
    }
}
