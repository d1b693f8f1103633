//! The commands for a workstation, and how every command prints. Nothing here is particular to Linux.

pub mod allocations;
pub mod check_config;
pub mod cluster;
pub mod command;
pub mod crds;
pub mod doctor;
pub mod echo;
pub mod explain;
pub mod history;
pub mod inventory;
pub mod ip_masq_agent;
pub mod kubectl;
pub mod location;
pub mod move_claims;
pub mod plan;
pub mod release;
mod rest;
pub mod status;
pub mod table;
pub mod terminal;
pub mod uninstall;
