//! A pod's sandbox, as a runtime knows it.

use std::net::IpAddr;
use std::ops::Deref;

use ipnet::IpNet;
use serde_json::Value;

use super::{Family, Netns};

/// A namespace and the names under which it is given to plugins. Dropping it sends no DEL.
#[derive(Clone, Debug)]
pub struct Pod {
    pub netns: Netns,
    /// The container id.
    pub id: String,
    pub ifname: String,
    /// The pod's name in the Kubernetes namespace `default`.
    pub name: String,
    /// What ADD answered; null until then.
    pub result: Value,
}

impl Pod {
    /// A pod that no plugin has seen yet.
    #[expect(clippy::new_without_default, reason = "it changes the machine")]
    pub fn new() -> Self {
        let netns = Netns::new();
        let serial = netns.name().rsplit('-').next().unwrap_or_default().to_owned();
        Self {
            netns,
            id: format!("container{serial}"),
            ifname: "eth0".to_owned(),
            name: format!("pod{serial}"),
            result: Value::Null,
        }
    }

    /// The addresses in [`Pod::result`].
    pub fn ips(&self) -> Vec<IpAddr> {
        let entries = self.result["ips"].as_array().into_iter().flatten();
        entries.filter_map(|entry| Some(entry["address"].as_str()?.parse::<IpNet>().ok()?.addr())).collect()
    }

    #[track_caller]
    pub fn ip(&self, family: Family) -> IpAddr {
        match self.ips().into_iter().find(|address| Family::of(*address) == family) {
            Some(address) => address,
            None => panic!("no {family:?} address in {}", self.result),
        }
    }

    /// The name of the node's end of the pod's veth.
    #[track_caller]
    pub fn host_interface(&self) -> &str {
        let mut interfaces = self.result["interfaces"].as_array().into_iter().flatten();
        let host = interfaces.find(|interface| interface["sandbox"].as_str().is_none_or(str::is_empty));
        host.and_then(|interface| interface["name"].as_str()).expect("the result names a host interface")
    }
}

impl Deref for Pod {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
