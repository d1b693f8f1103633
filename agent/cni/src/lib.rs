//! The CNI plugin, which passes a runtime's calls on to the agent.

mod call;
pub mod client;
mod plugin;
mod result;
#[cfg(test)]
mod tests;

pub use plugin::main;
