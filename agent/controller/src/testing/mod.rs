//! The controller without I/O, for simulations: a model of the API server, and a controller that moves one step at a
//! time. Both are deterministic and read no clock.
//!
//! ```
//! use berth_controller::testing::{ApiServer, Controller, Kind};
//! use serde_json::json;
//!
//! let mut server = ApiServer::default();
//! let claim = Kind::Claim.key("default", "web");
//! server.create(&Kind::Class.key("", "lan"), json!({"spec": {"ipFamily": "IPv4"}}));
//! server.create(&Kind::Pool.key("", "lan"), json!({"spec": {"cidr": "10.0.0.0/28", "classNames": ["lan"]}}));
//! server.create(&claim, json!({"spec": {"className": "lan"}}));
//! Controller::start(&server).settle(&mut server, jiff::Timestamp::UNIX_EPOCH);
//! assert!(server.get(&claim).unwrap()["status"]["address"].is_string());
//! ```

mod controller;
mod server;

pub use controller::Controller;
pub use server::{ApiServer, Change, Object};

pub use crate::kind::{Key, Kind};
