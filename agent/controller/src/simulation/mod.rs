//! Two controllers against a model of the API server, with stale caches, late writes and crashes in any order.
//! Every plan is also compared with a whole plan.

mod claims;
mod incremental;
mod nodes;
mod support;
mod unreadable;
