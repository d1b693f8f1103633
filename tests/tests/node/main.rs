//! One node's agent and plugin, as a runtime and an operator use them.

mod addresses;
mod chaining;
mod command_line;
mod conditions;
mod errors;
mod installation;
mod verbs;
