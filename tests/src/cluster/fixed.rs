//! Classes and claims for pods that keep their addresses.

use std::process::Command;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Api, ControlPlane, Daemon};
use crate::lab::{Agent, Family, Node, Pod, binary, wait_for};

const GROUP: &str = "/apis/berth.dev/v1alpha1";

/// The path of an IPClaim in the namespace `default`.
pub fn claim_path(name: &str) -> String {
    format!("{GROUP}/namespaces/default/ipclaims/{name}")
}

/// `pod`, naming these claims, separated by commas.
pub fn claiming(mut pod: Value, claims: &str) -> Value {
    pod["metadata"]["annotations"]["berth.dev/claim"] = claims.into();
    pod
}

/// Cuts a node off from the API server alone, or joins it again.
pub fn partition(node: &Node, is_cut: bool) {
    node.nft(match is_cut {
        true => "table inet cut { chain out { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }; }",
        false => "delete table inet cut",
    });
}

/// Waits until the agent has withdrawn the pod's addresses for want of a hold, and has said so.
#[track_caller]
pub fn wait_cut_off(agent: &Agent, pod: &Pod) {
    wait_for("the address to be withdrawn", || !pod.succeeds("ip link show eth0"));
    let is_told = |event: &Value| event["reason"] == "HoldLost" && event["pod"] == format!("default/{}", pod.name);
    agent.wait_status("word of it", |status| status["events"].as_array().is_some_and(|all| all.iter().any(is_told)));
}

impl ControlPlane {
    /// Runs `berth controller` on the API server's host, with the rights that `deploy/berth.yaml` grants.
    pub fn controller(&self) -> Daemon {
        self.controller_with("")
    }

    /// The same with more arguments, split at white space.
    pub fn controller_with(&self, arguments: &str) -> Daemon {
        // Its watches would back off if they began before the kinds are served.
        for kind in ["ipclasses", "ippools", "ipclaims", "ipallocations"] {
            self.wait("the kind to be served", &format!("{GROUP}/{kind}?limit=1"), Value::is_object);
        }
        let kubeconfig = self.account_kubeconfig("berth-controller");
        let (kubeconfig, berth) = (kubeconfig.display(), binary("berth"));
        self.host.daemon("env", &format!("KUBECONFIG={kubeconfig} {} controller {arguments}", berth.display()))
    }

    /// `berth` as an administrator, with these arguments, split at white space.
    pub fn berth(&self, arguments: &str) -> Command {
        let mut command = self.host.command(binary("berth"));
        command.env("KUBECONFIG", self.pki.folder().join("admin.conf")).args(arguments.split_whitespace());
        command
    }
}

impl Api {
    /// Creates a class with these settings, and a pool of the same name behind it.
    #[track_caller]
    pub fn add_class(&self, name: &str, cidr: &str, mut settings: Value) {
        settings["ipFamily"] = Family::of(cidr.parse::<IpNet>().expect("a CIDR").addr()).pick("IPv4", "IPv6").into();
        self.add_object("ipclasses", "IPClass", name, &settings);
        self.add_object("ippools", "IPPool", name, &json!({"cidr": cidr, "classNames": [name]}));
    }

    /// Creates a claim and waits for its address or prefix.
    #[track_caller]
    pub fn add_claim(&self, name: &str, spec: &Value) -> IpNet {
        self.add_object("namespaces/default/ipclaims", "IPClaim", name, spec);
        let claim = self.wait("the claim to bind", &claim_path(name), |claim| claim["status"]["address"].is_string());
        let text = claim["status"]["address"].as_str().unwrap_or_default();
        text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from)).expect("an address or a prefix")
    }

    /// Makes the class the one whose prefixes become node blocks.
    #[track_caller]
    pub fn mark_block_class(&self, name: &str) {
        let marked = json!({"metadata": {"annotations": {"berth.dev/is-node-block-class": "true"}}});
        self.merge(&format!("{GROUP}/ipclasses/{name}"), &marked);
    }

    /// Claims a block as the node's agent does, and returns the claim's path.
    #[track_caller]
    pub fn ask_block(&self, node: &Value, name: &str, class: &str) -> String {
        let (node, uid) = (&node["metadata"]["name"], &node["metadata"]["uid"]);
        let metadata = json!({
            "name": name, "labels": {"berth.dev/node-block": uid},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}],
        });
        let spec = json!({"className": class});
        let claims = format!("{GROUP}/namespaces/kube-system/ipclaims");
        self.create(
            &claims,
            &json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClaim", "metadata": metadata, "spec": spec}),
        );
        format!("{claims}/{name}")
    }

    /// Waits until the block is bound, takes the hold as the node's agent does, and returns the prefix.
    #[track_caller]
    pub fn take_block(&self, node: &Value, claim: &str) -> String {
        let status = &self.wait("the block to bind", claim, |claim| claim["status"]["address"].is_string())["status"];
        assert_eq!(status["shared"], true, "every agent must see it");
        let holder = json!({
            "nodeName": node["metadata"]["name"], "nodeUID": node["metadata"]["uid"],
            "containerID": "", "ifname": "", "podName": "", "podUID": "",
        });
        self.merge(&format!("{claim}/status"), &json!({"status": {"holder": holder}}));
        status["address"].as_str().unwrap_or_default().into()
    }

    /// Creates one of berth's objects. `collection` is its path after the version.
    #[track_caller]
    pub fn add_object(&self, collection: &str, kind: &str, name: &str, spec: &Value) {
        let object =
            json!({"apiVersion": "berth.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.wait("the kind to be served", &format!("{GROUP}/{collection}?limit=1"), Value::is_object);
        self.create(&format!("{GROUP}/{collection}"), &object);
    }
}
