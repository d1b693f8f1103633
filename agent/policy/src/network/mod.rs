//! NetworkPolicy and ClusterNetworkPolicy.
//!
//! Both kinds are read into one [`Policy`]. [`Policies::judge`] gives the verdict on a flow straight from those, and
//! the [`Enforcer`] turns them into the chains and sets by which the kernel gives the same verdict.

mod coverage;
mod directory;
mod enforcer;
mod labels;
mod matches;
mod model;
mod plan;
mod policies;
mod program;
mod ranges;
mod sets;
pub mod spec;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod verdict;

pub use coverage::Coverage;
pub use directory::{Directory, KnownNode, KnownPod, Owner};
pub use enforcer::{Enforcer, Needs, Subject};
pub use labels::{Labels, Selector, Test};
pub use model::{ContainerPort, Policy, PortRange, Profile, Protocol};
pub use policies::Policies;
pub use program::{Chain, Delta, Id, Outcome, Region, SetShape, Step};
pub(crate) use ranges::Ranges;
pub use verdict::{Decision, Flow};
