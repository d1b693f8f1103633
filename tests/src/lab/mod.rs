//! Nodes, pods and traffic in throwaway network namespaces, around the real binaries.
//!
//! Everything cleans up on drop and may be used from parallel tests. A step that fails panics with
//! the cause; only what a test may expect to fail returns a `Result`.
//!
//! ```no_run
//! use berth_tests::lab::{Echo, Family, Node, Protocol, source_seen};
//!
//! let node = Node::new();
//! let _agent = node.agent().start();
//! let pod = node.add_pod();
//! let server = Echo::start(&node.outside, Family::V4.masqueraded());
//! let seen = source_seen(&pod, Protocol::Tcp, server.address).unwrap();
//! assert_eq!(seen.ip(), node.ip(Family::V4));
//! ```

mod agent;
mod capture;
mod cni;
mod craft;
mod echo;
mod family;
mod flow;
mod http;
mod netns;
mod node;
mod pair;
mod pod;
mod process;
mod scratch;
mod status;
mod wait;

pub use agent::{Agent, Launch};
pub use capture::{Capture, Packet};
pub use cni::{Call, Reply};
pub use craft::{Crafted, Mac};
pub use echo::{Connection, Echo, Protocol, reach, source_seen, wait_reached};
pub use family::Family;
pub use flow::{Flow, FlowReport};
pub use http::http;
pub use netns::Netns;
pub use node::{Node, POLICY};
pub use pair::{Listener, Pair, deliver};
pub use pod::Pod;
pub use process::{Run, binary, released, spawn_tied};
pub use scratch::Scratch;
pub(crate) use scratch::abandoned;
pub use status::{Status, Traffic, condition};
pub use wait::{PATIENCE, unix_time, wait_for, wait_some, wait_within};
