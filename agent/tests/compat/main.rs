//! A program written against the first release's library, which must go on compiling and working.

#![cfg(target_os = "linux")]
#![expect(deprecated, reason = "the adapters are what is tested")]

mod addresses;
mod agent;
mod kernel_signatures;
mod paths;
mod resources;
mod routing;
mod samples;
