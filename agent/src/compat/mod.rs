//! The library's paths from before the agent was split into crates. berth itself uses none of them.
//!
//! What has only moved is re-exported. What has changed shape has a deprecated adapter, which converts and calls
//! today's code. A type that holds such a type needs an adapter too. Add no path here.

#![doc(hidden)]

#[macro_use]
mod convert;

pub mod cli;
pub mod cluster;
pub mod cni;
pub mod controller;
pub mod dataplane;
pub mod ipam;
pub mod model;
pub mod node;
pub mod policy;
pub mod status;
pub mod store;
