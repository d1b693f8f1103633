//! Sizes a cluster's ranges, and places them where nothing else is.
//!
//! Errors are for the user of `berth plan`, so they name its flags.

pub mod amount;
pub mod ipv6;
mod layout;
mod planner;
mod request;
mod space;
#[cfg(test)]
mod tests;
mod workload;

pub use planner::{Bands, Counts, Offer, Plan, Range, Scheme, plan};
pub use request::{Blocks, MAX_NODES, MAX_SERVICES, Purpose, Request, Size};
pub use space::{PRIVATE, Space, check_range, size};
pub use workload::{Fit, Workload};
