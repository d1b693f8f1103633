//! What an operator sees of a node: `berth status`, the page, the metrics, and the alerts and dashboard built on them.

mod browser;
mod command;
mod endpoint;
mod metrics;
mod monitoring;
mod page;
mod support;
