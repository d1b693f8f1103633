//! A rig for EgressPolicies, shared by their tests and their benchmark.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;

use serde_json::{Value, json};

use super::{MadeUpNode, Member, Rig, items, pod_on};
use crate::lab::{Call, Echo, Family, Launch, Netns, Pod, condition, wait_for};

pub const EGRESS_POLICIES: &str = "/apis/berth.dev/v1alpha1/egresspolicies";

pub fn policy_path(name: &str) -> String {
    format!("{EGRESS_POLICIES}/{name}")
}

/// Three nodes with strict reverse-path filters, a controller, and the announced classes `lan4` and `lan6`.
///
/// The namespace `pay` has the label `team: pay`, and `web` has none. The outside host is the partner.
pub struct Gateways {
    pub rig: Rig<3>,
    /// For each family, at [`Family::masqueraded`].
    pub partner: [Echo; 2],
}

impl Gateways {
    /// `adjust` gets each node's name.
    pub fn start(adjust: impl Fn(&str, Launch) -> Launch) -> Self {
        let rig = Rig::start().with_controller();
        rig.wait("the kind to be served", EGRESS_POLICIES, Value::is_object);
        let rig = rig.with_agents(["one", "two", "three"], |api, object, launch| {
            object.create(api);
            adjust(&object.name, launch).start()
        });
        rig.nodes.iter().for_each(|member| member.node.set_sysctl("ipv4/conf/all/rp_filter", "1"));
        // Agents take VXLAN only from Nodes, and the controller's pod would run on one.
        let home = MadeUpNode::of("control-plane", &rig.host);
        rig.create("/api/v1/nodes", &json!({"metadata": {"name": home.name}}));
        home.report_addresses(&rig);
        for (name, cidr) in [("lan4", "192.0.2.128/28"), ("lan6", "2001:db8::100/124")] {
            rig.add_class(name, cidr, json!({"announce": true}));
        }
        for (name, labels) in [("pay", json!({"team": "pay"})), ("web", json!({}))] {
            rig.create("/api/v1/namespaces", &json!({"metadata": {"name": name, "labels": labels}}));
            rig.create(
                &format!("/api/v1/namespaces/{name}/serviceaccounts"),
                &json!({"metadata": {"name": "default"}}),
            );
        }
        let partner = Family::BOTH.map(|family| Echo::start(&rig.host.outside, family.masqueraded()));
        Self { rig, partner }
    }

    pub fn outside(&self) -> &Netns {
        &self.rig.host.outside
    }

    pub fn server(&self, family: Family) -> SocketAddr {
        self.partner[family.pick(0, 1)].address
    }

    pub fn member(&self, name: &str) -> &Member {
        self.rig.nodes.iter().find(|it| it.object.name == name).expect("a node of the rig")
    }

    /// The spec of a policy that gives the pods of `pay` an address of each family, through one of these nodes.
    pub fn translating(gateways: &[&str]) -> Value {
        json!({
            "sources": [{"namespaceSelector": {"matchLabels": {"team": "pay"}}}],
            "action": "Translate",
            "addresses": [{"className": "lan4"}, {"className": "lan6"}],
            "gatewaySelector": {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": gateways}]},
        })
    }

    /// Creates or replaces a policy, and returns the API server's status code and answer.
    pub fn offer(&self, name: &str, spec: &Value) -> (u16, Value) {
        let object = json!({"apiVersion": "berth.dev/v1alpha1", "kind": "EgressPolicy", "metadata": {"name": name}, "spec": spec});
        let path = format!("{}?fieldManager=test&force=true", policy_path(name));
        self.rig.request("PATCH", &path, "apply-patch+yaml", &object).expect("the API server answers")
    }

    /// Creates or replaces a policy, and waits until `Programmed` has this reason for it. Returns its addresses.
    #[track_caller]
    pub fn apply_until(&self, name: &str, spec: &Value, reason: &str) -> Vec<IpAddr> {
        let (code, answer) = self.offer(name, spec);
        assert!(code < 300, "{answer}");
        self.wait_programmed(name, reason).into_iter().map(|(address, _)| address).collect()
    }

    #[track_caller]
    pub fn apply(&self, name: &str, spec: &Value) -> Vec<IpAddr> {
        self.apply_until(name, spec, "InSync")
    }

    /// Returns each address with its gateway.
    #[track_caller]
    pub fn wait_programmed(&self, name: &str, reason: &str) -> Vec<(IpAddr, String)> {
        let policy = self.rig.wait(&format!("Programmed to be {reason}"), &policy_path(name), |it| {
            let is_current =
                reason == "NodesPending" || it["status"]["observedGeneration"] == it["metadata"]["generation"];
            is_current && condition(&it["status"], "Programmed").1 == reason
        });
        Self::placed(&policy)
    }

    fn placed(policy: &Value) -> Vec<(IpAddr, String)> {
        let read =
            |it: &Value| Some((it["address"].as_str()?.parse().ok()?, it["node"].as_str().unwrap_or_default().into()));
        policy["status"]["addresses"].as_array().into_iter().flatten().filter_map(read).collect()
    }

    /// Waits until the policy is Programmed with no address on this node.
    #[track_caller]
    pub fn wait_moved_off(&self, name: &str, node: &str) -> Vec<(IpAddr, String)> {
        Self::placed(&self.rig.wait("another gateway", &policy_path(name), |it| {
            condition(&it["status"], "Programmed").0 == "True" && Self::placed(it).iter().all(|(_, it)| it != node)
        }))
    }

    /// Deletes all policies, and waits until their claims have gone and every agent knows.
    #[track_caller]
    pub fn clear(&self) {
        self.rig.request("DELETE", EGRESS_POLICIES, "", &Value::Null).expect("the API server answers");
        let claims = "/apis/berth.dev/v1alpha1/namespaces/kube-system/ipclaims";
        wait_for("the claims to go", || items(&self.rig.get(claims)).is_empty());
        self.rig.nodes.iter().for_each(|it| _ = it.agent().wait_condition("EgressPolicy", "True", "NoPolicies"));
    }

    /// Prepares the ADD of a pod that the API does not have.
    pub fn sandbox(member: &Member, namespace: &str, pod: &Pod, uid: &str) -> Call {
        let arguments = format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={};K8S_POD_UID={uid}", pod.name);
        member.node.cni("ADD", pod).env("CNI_ARGS", &arguments).annotation("a", "b")
    }

    /// Starts a pod with the label `app`.
    #[track_caller]
    pub fn start_pod(&self, member: &Member, namespace: &str, app: &str) -> Pod {
        let pod = Pod::new();
        let mut object = pod_on(&pod.name, &member.object.name);
        object["spec"]["nodeName"] = member.object.name.as_str().into();
        object["metadata"]["labels"] = json!({"app": app});
        let object = self.rig.create(&format!("/api/v1/namespaces/{namespace}/pods"), &object);
        let add = Self::sandbox(member, namespace, &pod, object["metadata"]["uid"].as_str().unwrap_or_default());
        Pod { result: add.run().ok(), ..pod }
    }

    /// Connects a node to the link, or cuts it off. Its kernel keeps all that it had, which is the harder case.
    pub fn set_link(&self, name: &str, is_up: bool) {
        let number = self.rig.nodes.iter().position(|it| it.object.name == name).expect("a node of the rig") + 1;
        self.outside().ip_batch(&format!("link set port{number} {}\nlink show lan", if is_up { "up" } else { "down" }));
        self.member(name).node.ip_batch("link show eth0");
    }
}

impl Deref for Gateways {
    type Target = Rig<3>;

    fn deref(&self) -> &Rig<3> {
        &self.rig
    }
}
