//! The shipped eBPF object, run on crafted packets. `$BERTH_EBPF_OBJECT` names another build.
//!
//! A test run cannot carry `tc_index` from one program to the next, so learning a lease is tested
//! with real traffic, in `fastpath`.

mod passing;
mod repeating;
mod revoking;
mod rig;
