//! The CNI plugin, which passes a runtime's calls on to the agent, and its installation.

mod call;
pub mod client;
pub mod install;
mod plugin;
mod result;
#[cfg(test)]
mod tests;

pub use plugin::main;
