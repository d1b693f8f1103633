//! The few fields of Kubernetes' own objects that berth reads. The rest is skipped unparsed.
//!
//! Each type works with `kube::Api` and with a [`Watch`](crate::watch::Watch). It holds all of the object's labels and
//! annotations, so whoever keeps many objects should keep only what it needs of each.

mod common;
mod network_policy;
mod node;
mod pod;

pub use common::{MetadataExt, Namespace, ObjectCondition};
pub use network_policy::{CLUSTER_POLICY_DEFINITION, ClusterNetworkPolicy, Definition, NetworkPolicy};
pub use node::{Node, NodeTaint};
pub use pod::{Pod, SchedulingGate};
