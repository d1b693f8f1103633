//! Writes to the API server: what one is, when it may be sent, and the client that sends it.

mod client;
mod pacing;
mod planned;

pub use client::Api;
pub(crate) use client::unless_beaten;
pub use pacing::Pacing;
#[cfg(any(test, feature = "testing"))]
pub use planned::Operation;
pub use planned::{Plan, PlannedWrite, Precondition};
