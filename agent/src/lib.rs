//! berth gives Kubernetes pods their addresses and decides which traffic leaves under the node's.
//!
//! Imports point one way: `cli` -> {`node`, `controller`, `status`, `cni`} -> {`store`, `dataplane`, `cluster`}
//! -> {`ipam`, `policy`} -> `model`.

pub mod cli;
pub mod cluster;
pub mod cni;
pub mod controller;
pub mod dataplane;
pub mod ipam;
pub mod model;
pub mod node;
pub mod policy;
pub mod status;
pub mod store;

/// Property tests try the same cases on every run, unless `PROPTEST_RNG_SEED` says otherwise.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    Config { rng_seed, failure_persistence: None, ..config }
}
