//! The only code that touches the kernel.

pub mod announce;
pub mod cleanup;
pub mod config_watch;
pub mod conntrack;
pub mod denied;
pub mod drops;
pub mod fastpath;
pub mod gateway;
pub mod host_firewall;
pub mod inspect;
mod netfilter;
pub mod netlink;
mod nflog;
mod nfnetlink;
pub mod nft;
mod nft_attributes;
pub mod probe;
pub mod process;
pub mod socket;
pub mod sysctl;
pub mod wrong_source;
