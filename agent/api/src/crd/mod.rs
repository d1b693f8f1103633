//! The `berth.dev/v1alpha1` API, the IPAMClaim that berth also serves, and the names that both sides derive.
//!
//! The doc comments on the types become the descriptions in the CRDs.

mod allocation;
mod claim;
mod class;
mod egress;
mod ipam_claim;
mod pool;
mod values;

pub use allocation::{ClaimRef, IPAllocation, IPAllocationSpec, Purpose, Retention};
pub use claim::{HeldBy, Holder, IPClaim, IPClaimSpec, IPClaimStatus};
pub use class::{IPClass, IPClassSpec, IPClassStatus, Requirement, Selector};
pub use egress::{
    AddressInUse, AddressRequest, EgressAction, EgressPolicy, EgressPolicySpec, EgressPolicyStatus, EgressSource,
};
pub use ipam_claim::{IPAMClaim, IPAMClaimSpec, IPAMClaimStatus, OwnerPod};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use pool::{IPPool, IPPoolSpec, IPPoolStatus};
pub use values::{Address, IpFamily, ReclaimPolicy, Reservations};

/// Keeps a claim while it has a holder, and a pool while it has allocations. Only the controller writes it.
pub const FINALIZER: &str = "berth.dev/in-use";
/// On an IPClass, with the value `true`.
pub const DEFAULT_CLASS: &str = "berth.dev/is-default-class";
/// The operator's word that a node is off.
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// berth's own CRDs. IPAMClaim's is not among them, since another project may have installed it.
pub fn crds() -> [CustomResourceDefinition; 5] {
    [IPClass::crd(), IPPool::crd(), IPClaim::crd(), IPAllocation::crd(), EgressPolicy::crd()]
}
