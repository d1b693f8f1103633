use std::collections::BTreeMap;

pub use berth_api::names::{
    ADDRESS_POLICY, CONFIG, CONTROLLER, DRAIN_POD_CIDRS, FULL_TAINT, IP_RESOURCE, IS_NODE_BLOCK_CLASS, MIRROR_LABEL,
    NAMESPACE, NODE_BLOCK, NODE_BLOCK_NAMESPACE, RESERVE_FIRST, RETIRED_POD_CIDRS, WAITING_FOR, backing_claim,
    block_claim, has_ended,
};
use berth_proto::annotations as today;
pub use berth_proto::{
    annotations::{CLAIM, CLASS, DEFAULT_NETWORK, MAX_NAMES, OVN_IPAM_CLAIM},
    names::{fit, is_name, is_plain},
};
use kube::api::ObjectMeta;

use crate::compat::convert::copy;

#[deprecated = "kept only for older programs"]
pub const ANNOTATIONS: [&str; 4] = [CLAIM, CLASS, OVN_IPAM_CLAIM, DEFAULT_NETWORK];

old_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    PodIdentity = today::PodIdentity { name: String, uid: String, is_slot: bool }
}

impl PodIdentity {
    pub fn of(pod: &ObjectMeta) -> Self {
        berth_api::names::pod_identity(pod).into()
    }

    pub fn claim_for(&self, class: &str) -> String {
        today::PodIdentity::claim_for(&copy(self), class)
    }
}

old_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    Wants = today::Wants { claims: Vec<String>, classes: Vec<String>, ipam_claim: Option<String> }
}

impl Wants {
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, String> {
        today::Wants::read(annotations).map(Self::from)
    }

    pub fn is_empty(&self) -> bool {
        today::Wants::is_empty(&copy(self))
    }

    pub fn claim_names(&self, pod: &PodIdentity) -> Vec<String> {
        today::Wants::claim_names(&copy(self), &copy(pod))
    }
}
