//! Takes berth out of a cluster.
//!
//! Each step reads the cluster afresh and can be repeated, so an interrupted uninstall is finished by another.

mod agents;
pub mod command;
mod nodes;
mod one_node;
mod pods;
mod steps;
mod survey;
mod uninstaller;

pub use one_node::NodeSurvey;
pub use survey::Survey;
pub use uninstaller::Uninstall;
