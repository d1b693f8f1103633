//! Links, addresses, routes and neighbours, through rtnetlink.

mod addresses;
mod connection;
pub mod foreign_routes;
mod items;
mod link;
pub mod monitor;
mod namespace;
mod neighbours;
mod nexthops;
pub mod pod_end;
pub mod probe_device;
mod routes;
mod rules;
pub mod survey;
pub mod tunnel;
pub mod veth;

pub use connection::Netlink;
pub use link::{Filter, Link, Setting};
pub use namespace::Namespace;
pub use routes::FoundRoute;
