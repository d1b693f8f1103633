//! The Kubernetes API: berth's own kinds, and the client.

pub mod client;
pub mod crd;
pub mod demands;
pub mod names;
