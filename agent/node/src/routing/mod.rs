//! The node's own network: its sysctls, its tunnel, and the routes for its blocks, other nodes and claims.
//!
//! [`Routing`](machine::Routing) decides, on the plans of [`mesh`]. [`io`] runs it on a thread of its own, which may
//! wait for a dump of the kernel's routes while ADDs go on.

mod effect;
pub mod fallback;
pub mod io;
pub mod ip_rules;
mod machine;
pub mod mesh;
pub mod messages;
pub mod peers;
mod prober;
pub mod tunnel_health;
