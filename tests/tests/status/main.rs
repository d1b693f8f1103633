//! What an operator sees of a node: `berth status`, the page and the metrics.

mod browser;
mod command;
mod endpoint;
mod metrics;
mod page;
mod support;
