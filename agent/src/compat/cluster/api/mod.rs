pub mod names;
mod resources;

pub use berth_api::crd::{
    Address, ClaimRef, DEFAULT_CLASS, FINALIZER, Holder, IPAMClaimSpec, IPAllocation, IPAllocationSpec, IPClaimSpec,
    IPClassSpec, IPPoolSpec, IpFamily, OUT_OF_SERVICE, OwnerPod, Purpose, ReclaimPolicy, Requirement, Reservations,
    Retention, Selector, crds,
};
pub use resources::{IPAMClaim, IPAMClaimStatus, IPClaim, IPClaimStatus, IPClass, IPClassStatus, IPPool, IPPoolStatus};

#[deprecated = "kept only for older programs"]
pub const ERROR_ALLOCATING_POD: &str = "ErrorAllocatingPod";
