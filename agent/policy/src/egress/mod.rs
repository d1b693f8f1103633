//! EgressPolicy: which source a pod's traffic has outside the cluster.
//!
//! [`Policies::plan`] gives a pod's [`Plan`], from which come both the kernel's rules and the verdict on a flow.

mod model;
mod plan;
#[cfg(test)]
mod tests;

pub use model::{Action, Destinations, Policy, Source};
pub use plan::{Coverage, Outcome, Plan, Policies, Step, Subject};
