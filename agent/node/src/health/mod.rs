//! What the agent says of itself: the status, the counts for `/metrics`, and conditions and Events in the API.

mod api_connection;
pub mod meters;
mod network;
mod registry;
pub mod report;
pub(crate) mod reporter;
mod totals;
pub mod update;

pub use registry::StatusRegistry;
