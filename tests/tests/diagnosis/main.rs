//! `berth explain` held against real packets, and `berth doctor` against planted faults.

mod bundle;
mod faults;
mod obstacles;
mod offload;
mod plugin;
mod support;
mod ways;
