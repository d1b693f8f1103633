//! The Kubernetes API: berth's own kinds, what it reads of the others, and how it watches and writes them.

pub mod backoff;
pub mod client;
pub mod crd;
pub mod demands;
pub mod events;
pub mod lenient;
pub mod names;
pub mod node_network;
pub mod objects;
pub mod quantity;
pub mod watch;
