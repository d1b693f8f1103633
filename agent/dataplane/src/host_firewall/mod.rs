//! Other programs' firewall rules that affect pods' traffic, in nftables and in legacy iptables.
//!
//! Everything here blocks, needs only NET_ADMIN, and runs no program.

mod backend;
mod chains;
mod forward;
mod legacy;
mod nft;
mod old_chain;
mod own;
mod rule;
mod walk;

pub use chains::{Chains, service};
pub use forward::dropping_chains;
pub use old_chain::{OldChain, every_old_chain, old_chains, retire};
pub use own::{delete_own_table, own_families};
pub use walk::Packet;
