//! The same, with Nodes that come and go, their agents' blocks, their taints, and gated pods.

use berth_api::{
    crd::OUT_OF_SERVICE,
    names::{FULL_TAINT, IP_RESOURCE, IS_NODE_BLOCK_CLASS, NODE_BLOCK, NODE_BLOCK_NAMESPACE, RESERVE_FIRST},
};
use berth_proto::annotations::CLASS;

use super::*;

/// Each is also the name of its one node.
const RACKS: [&str; 2] = ["0", "1"];

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Server {
    /// As someone who always reads the latest version.
    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut Value)) {
        if let Some(mut object) = self.objects.get(key).cloned() {
            change(&mut object);
            self.store(key, object);
        }
    }

    fn delete(&mut self, key: &Key) {
        self.edit(key, |object| object["metadata"]["deletionTimestamp"] = json!(NOW));
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |(key, _)| key.kind == kind).map(|(_, object)| object)
    }
}

fn racked_cluster() -> Server {
    let mut server = cluster();
    let marked = parse(json!({"name": "blocks", "annotations": {IS_NODE_BLOCK_CLASS: "true"}}));
    let spec = json!({"ipFamily": "IPv4", "prefixLength": 29, "reclaimPolicy": "Retain"});
    server.apply(&Step::create(Kind::Class, &marked, spec));
    for rack in RACKS {
        let spec = json!({"cidr": format!("10.2.{rack}.0/28"), "classNames": ["blocks"], "scope": {"rack": rack}});
        server.create(Kind::Pool, rack, &spec);
    }
    Controller::default().settle(&mut server);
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
    fn act(&mut self, server: &mut Server, what: u8, which: usize) {
        let rack = RACKS[which % 2];
        let key = Kind::Node.key("", rack);
        let Some(uid) = server.objects.get(&key).map(|node| node["metadata"]["uid"].clone()) else {
            server.apply(&Step::create(Kind::Node, &parse(json!({"name": rack, "labels": {"rack": rack}})), json!({})));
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
            0 => server.edit(&key, |node| {
                let taint = json!({"key": OUT_OF_SERVICE, "effect": "NoExecute"});
                node["spec"]["taints"] = list(&node["spec"]["taints"]).cloned().chain([taint]).collect();
                *self.taints.entry(rack).or_default() += 1;
            }),
            1 => server.edit(&key, |node| node["status"]["capacity"][IP_RESOURCE] = (which / 2 % 2).to_string().into()),
            2 if self.served.remove(&(rack, name.clone())).is_some() => {
                server.edit(&claim, |claim| claim["status"]["holder"] = Value::Null);
                server.delete(&claim);
            }
            _ if !server.objects.contains_key(&claim) => {
                let metadata = json!({
                    "name": name, "namespace": NODE_BLOCK_NAMESPACE, "labels": {NODE_BLOCK: uid},
                    "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": rack, "uid": uid}],
                });
                server.apply(&Step::create(Kind::Claim, &parse(metadata), json!({"className": "blocks"})));
            }
            _ => server.edit(&claim, |claim| {
                if claim["status"]["address"].is_string() && claim["metadata"]["deletionTimestamp"].is_null() {
                    claim["status"]["holder"] =
                        json!({"nodeName": rack, "nodeUID": uid, "containerID": "", "ifname": "", "podName": "", "podUID": ""});
                    self.served.insert((rack, name), claim["status"]["address"].clone());
                }
            }),
        }
    }

    fn check(&self, server: &Server) {
        for ((rack, name), address) in &self.served {
            let claim = &server.objects[&Kind::Claim.key(NODE_BLOCK_NAMESPACE, name)];
            assert!(claim["status"]["holder"]["nodeName"] == *rack && claim["metadata"]["deletionTimestamp"].is_null());
            assert!(address.as_str().unwrap().starts_with(&format!("10.2.{rack}.")));
            assert_eq!(server.bound().filter(|(_, _, other)| address == other).count(), 1, "{address} is doubled");
        }
        for (rack, count) in &self.taints {
            let taints = list(&server.objects[&Kind::Node.key("", rack)]["spec"]["taints"]);
            assert_eq!(taints.filter(|taint| taint["key"] == OUT_OF_SERVICE).count(), *count, "a taint was lost");
        }
        for pod in server.of_kind(Kind::Pod).filter(|pod| pod["spec"]["schedulingGates"][0].is_null()) {
            let is_own = |claim: &&Value| claim["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"];
            let rack = &server.of_kind(Kind::Claim).find(is_own).unwrap()["status"]["scope"]["rack"];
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
        let (mut server, mut controllers, mut truth) = (racked_cluster(), <[Controller; 2]>::default(), Truth::default());
        for (what, who, which) in events {
            let controller = &mut controllers[who];
            match what {
                0..=5 => truth.act(&mut server, what, which),
                6 if which < 20 => {
                    let metadata = json!({"name": format!("p{}", which % 2), "namespace": "n", "annotations": {CLASS: "carved"}});
                    let spec = json!({"schedulingGates": [{"name": RESERVE_FIRST}]});
                    server.apply(&Step::create(Kind::Pod, &parse(metadata), spec));
                }
                7 if which < 10 => {
                    *controller = Controller::default();
                    controller.catch_up(&server);
                }
                // One controller's view of the Nodes is far behind that of their claims.
                8..=26 if who == 1 && WATCHED[which % WATCHED.len()] == Kind::Node => {}
                6..=26 => controller.watch(&server, which % WATCHED.len()),
                _ if controller.unsent.is_empty() => controller.unsent = controller.plan(),
                _ => controller.advance(&mut server, which),
            }
            truth.check(&server);
        }
        (0..RACKS.len()).for_each(|rack| truth.act(&mut server, 1, rack));
        // Twice, since the minute of one may be that in which the other added a taint.
        [0, 1, 0, 1].into_iter().for_each(|who| controllers[who].settle(&mut server));
        truth.check(&server);
        let is_live = |uid: &Value| server.of_kind(Kind::Node).any(|node| node["metadata"]["uid"] == *uid);
        let blocks: Vec<_> = server.of_kind(Kind::Claim).filter(|claim| claim["spec"]["className"] == "blocks").collect();
        prop_assert!(blocks.iter().all(|it| is_live(&it["metadata"]["labels"][NODE_BLOCK]) && it["status"]["shared"] == true));
        prop_assert_eq!(server.count(|kind, it| kind == Kind::Allocation && it["spec"]["className"] == "blocks"), blocks.len());
        for node in server.of_kind(Kind::Node) {
            let is_tainted = list(&node["spec"]["taints"]).any(|taint| taint["key"] == FULL_TAINT);
            prop_assert_eq!(is_tainted, node["status"]["capacity"][IP_RESOURCE] == "0");
        }
        prop_assert!(server.of_kind(Kind::Pod).all(|pod| pod["spec"]["schedulingGates"][0].is_null()));
    }
}
