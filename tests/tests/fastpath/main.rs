//! The fast path must be invisible except for its speed.
//!
//! Most tests run one scenario with it off, on, and on through clsact, in both families. They require
//! the same outcome, and check by the agent's counters that it really carried the flow.

mod changes;
mod conntrack;
mod devices;
mod exclusions;
mod isolation;
mod packets;
mod paths;
mod settings;
mod table;
mod tunnel;
mod world;
