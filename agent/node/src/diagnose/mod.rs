//! Explains a flow, and looks for faults on the node.

pub mod doctor;
pub mod explain;
