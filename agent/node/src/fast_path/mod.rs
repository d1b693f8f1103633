//! Keeps the eBPF programs on the right devices. Attaching waits for RCU, so this has a thread, and no ADD does it.

pub mod command;
mod io;
pub mod leases;
mod machine;

pub use io::FastPath;
