//! Objects that tests create, and their paths in the API.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::Api;
use crate::lab::{Family, Netns, Node};

pub(super) const BUSYBOX: &str = "berth.test/busybox:1";
pub const MASQUERADE_CONFIG: &str = "/api/v1/namespaces/kube-system/configmaps/ip-masq-agent";

pub fn node_path(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

pub fn pod_path(name: &str) -> String {
    format!("/api/v1/namespaces/default/pods/{name}")
}

/// An idle busybox pod, labelled `name`, that the scheduler must place on `node`. Edit the JSON for more.
pub fn pod_on(name: &str, node: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"name": name}},
        "spec": {
            "nodeSelector": {"kubernetes.io/hostname": node},
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "main", "image": BUSYBOX, "imagePullPolicy": "Never"}],
        },
    })
}

/// A Node object with no kubelet behind it, as large as a cloud's: about 12 kB of JSON.
#[derive(Clone, Debug)]
pub struct MadeUpNode {
    pub name: String,
    pub addresses: [IpAddr; 2],
    pub blocks: [IpNet; 2],
}

impl MadeUpNode {
    /// With a lab node's addresses and blocks.
    pub fn of(name: &str, node: &Node) -> Self {
        Self {
            name: name.into(),
            addresses: Family::BOTH.map(|f| node.ip(f)),
            blocks: Family::BOTH.map(|f| node.block(f)),
        }
    }

    /// The `index`th, below 16,384, of nodes that lab nodes can only reach through their router.
    pub fn remote(index: u16) -> Self {
        let [high, low] = index.to_be_bytes();
        let block = |address: IpAddr, length| IpNet::new(address, length).expect("a valid prefix length");
        Self {
            name: format!("remote{index}"),
            addresses: [
                Ipv4Addr::new(198, 18, high, low).into(),
                Ipv6Addr::new(0x2001, 0xdb8, 0x18, 0, 0, 0, 1, index).into(),
            ],
            blocks: [
                block(Ipv4Addr::new(10, 128 + high, low, 0).into(), 24),
                block(Ipv6Addr::new(0xfd00, 0x128, index, 0, 0, 0, 0, 0).into(), 64),
            ],
        }
    }

    pub fn path(&self) -> String {
        node_path(&self.name)
    }

    /// The route to its block of `family` in `netns`, as `ip route` prints it; empty if there is none.
    pub fn route_in(&self, netns: &Netns, family: Family) -> String {
        netns.sh(&format!("ip {} route show {}", family.pick("-4", "-6"), family.pick(self.blocks[0], self.blocks[1])))
    }

    #[track_caller]
    pub fn create(&self, api: &Api) {
        let (name, zone) = (&self.name, "region-1a");
        let images: Vec<_> = (0..50)
            .map(|n| {
                let image = format!("registry.example.com/team-{n}/service-{n}");
                json!({"names": [format!("{image}@sha256:{n:064}"), format!("{image}:v1.{n}.0")], "sizeBytes": 50_000_000})
            })
            .collect();
        let resources = json!({"cpu": "8", "memory": "32Gi", "ephemeral-storage": "100Gi", "pods": "110"});
        let node = json!({
            "metadata": {
                "name": name,
                "labels": {
                    "kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux", "kubernetes.io/hostname": name,
                    "node.kubernetes.io/instance-type": "standard-8", "topology.kubernetes.io/zone": zone,
                    "topology.kubernetes.io/region": "region-1", "example.com/node-pool": "general-purpose",
                },
                "annotations": {
                    "node.alpha.kubernetes.io/ttl": "0",
                    "volumes.kubernetes.io/controller-managed-attach-detach": "true",
                    "csi.volume.kubernetes.io/nodeid": format!(r#"{{"disk.csi.example.com":"{zone}/{name}"}}"#),
                },
            },
            "spec": {"podCIDRs": self.blocks.map(|block| block.to_string()), "providerID": format!("example://{zone}/{name}")},
            "status": {
                "addresses": self.address_list(),
                "allocatable": resources,
                "capacity": resources,
                "conditions": conditions(0),
                "images": images,
                "nodeInfo": {
                    "architecture": "amd64", "operatingSystem": "linux", "osImage": "Debian GNU/Linux 12 (bookworm)",
                    "kernelVersion": "6.1.0", "kubeletVersion": "v1.34.3", "containerRuntimeVersion": "containerd://1.7.0",
                },
            },
        });
        api.create("/api/v1/nodes", &node);
    }

    /// Writes [`MadeUpNode::addresses`] to the object.
    #[track_caller]
    pub fn report_addresses(&self, api: &Api) {
        api.merge(&format!("{}/status", self.path()), &json!({"status": {"addresses": self.address_list()}}));
    }

    /// What a kubelet does to say that it lives. `beat` is a time in seconds, below 3,600.
    #[track_caller]
    pub fn heartbeat(&self, api: &Api, beat: u32) {
        api.patch(&format!("{}/status", self.path()), &json!({"status": {"conditions": conditions(beat)}}));
    }

    fn address_list(&self) -> Value {
        let [v4, v6] = self.addresses.map(|address| json!({"type": "InternalIP", "address": address}));
        json!([v4, v6, {"type": "Hostname", "address": self.name}])
    }
}

fn conditions(beat: u32) -> Value {
    let healthy = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ];
    let time = format!("2026-01-01T00:{:02}:{:02}Z", beat / 60, beat % 60);
    json!(healthy.map(|(kind, status, reason)| json!({
        "type": kind, "status": status, "reason": reason, "message": "the kubelet has nothing to complain of",
        "lastHeartbeatTime": time, "lastTransitionTime": "2026-01-01T00:00:00Z",
    })))
}
