//! Nodes that test their own paths. Each outage is planted in the kernel, and must be healed or named.

mod egress;
mod fallback;
mod faults;
mod harmless;
mod support;
