//! What the scheduler has put on a node, and how many pods in all it may put there.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::annotations::Annotations;

use crate::ledger::Ledger;

/// Caps the capacity of a huge (IPv6) block, so that the figure stays the same and the Node needs no updates.
const MAX_ADVERTISED: u64 = 1_000_000;
/// A pod's request beyond this reserves nothing, so that one pod cannot make its node empty a pool.
const MAX_PER_POD: u64 = 16;

/// A pod that is bound to this node and has not finished.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodNeed {
    /// The pod's UID as the runtime passes it to ADD.
    pub uid: String,
    /// Its request for the resource `berth.dev/ip`, as the scheduler counts it.
    pub request: u64,
    /// Whether it takes an address from the node's blocks.
    pub uses_block: bool,
    /// Its first address, once it has one.
    pub address: Option<IpAddr>,
    pub annotations: Annotations,
}

/// A namespace and a name.
pub type PodName = (String, String);
pub type Pods = BTreeMap<PodName, PodNeed>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// The sum of the pods' requests.
    pub requested: u64,
    /// The part of `requested` for which the node sets addresses aside.
    pub backed: u64,
    /// Addresses that pods on the node are owed and have not taken yet.
    pub owed: u64,
}

impl Load {
    pub fn of(pods: &Pods, ledger: &Ledger) -> Self {
        let mut attached = BTreeMap::<_, Vec<&str>>::new();
        for pod in ledger.attachments().filter(|it| it.claimed.is_empty()).filter_map(|it| it.sandbox.pod.as_ref()) {
            attached.entry((&pod.namespace, &pod.name)).or_default().push(&pod.uid);
        }
        let mut load = Self::default();
        for ((namespace, name), pod) in pods {
            let uids = attached.get(&(namespace, name)).into_iter().flatten();
            let attached = uids.filter(|uid| uid.is_empty() || **uid == pod.uid).count() as u64;
            // Another plugin's pod has its address from the block already.
            let taken = attached.max(pod.address.is_some_and(|address| ledger.is_foreign(address)).into());
            let backed = pod.request.min(MAX_PER_POD);
            load.requested = load.requested.saturating_add(pod.request);
            load.backed += backed;
            load.owed += backed.max(pod.uses_block.into()).saturating_sub(taken);
        }
        load
    }

    /// The total to advertise with `free` addresses in the scarcer family. It does not move as a pod with the
    /// request comes and goes, and any other use of an address lowers it.
    ///
    /// It is never below what is requested, or a restarting kubelet would reject pods that are running.
    pub fn capacity(&self, free: u128) -> u64 {
        let total = free.saturating_add(self.backed.into()).saturating_sub(self.owed.into());
        (total.min(MAX_ADVERTISED.into()) as u64).max(self.requested)
    }
}
