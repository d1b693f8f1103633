mod connection;
mod link;
pub mod monitor;
pub mod survey;
pub mod veth;

pub use berth_dataplane::netlink::Filter;
pub use connection::{FoundRoute, Namespace, Netlink};
pub use link::Link;

pub mod tunnel {
    pub use berth_dataplane::netlink::tunnel::Tunnel;
}
