//! What crosses a process boundary: the socket's messages, the status, annotations, and what berth leaves in the
//! kernel and on the disk for its next run.

pub mod alias;
pub mod annotations;
pub mod attachment;
pub mod client;
pub mod condition;
pub mod config_files;
pub mod egress;
pub mod explain;
pub mod findings;
pub mod history;
pub mod kernel;
pub mod names;
pub mod net;
pub mod network_policy;
pub mod notice;
pub mod reason;
pub mod status;
mod text;
pub mod tombstones;
pub mod verdict;
pub mod wire;

pub use text::{clip, digest, hex, list};

/// Property tests try the same cases on every run, unless `PROPTEST_RNG_SEED` says otherwise.
#[cfg(any(test, feature = "testing"))]
pub fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    Config { rng_seed, failure_persistence: None, ..config }
}
