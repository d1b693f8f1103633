use std::{fmt, net::IpAddr};

use berth_proto::attachment::{self as today, Hooking, Network};
pub use berth_proto::attachment::{Key, MAX_CONTAINER_ID, PodRef, VETH_PREFIX, is_host_interface};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::compat::convert::copy;

old_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    Sandbox = today::Sandbox { netns: String, pod: Option<PodRef>, opted_out: bool, shaped: bool, attempt: String }
    added { network: Network::default() }
}

impl Sandbox {
    pub fn barred(&self) -> Option<Hooking> {
        today::Sandbox::barred(&copy(self))
    }
}

old_struct! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    Attachment = today::Attachment {
        #[serde(flatten)]
        key: Key,
        addresses: Vec<IpAddr>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        claimed: Vec<IpNet>,
        mtu: u32,
        #[serde(flatten)]
        sandbox: Sandbox,
    }
}

impl fmt::Display for Attachment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        today::Attachment::from(self.clone()).fmt(formatter)
    }
}
