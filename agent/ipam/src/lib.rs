//! Who holds which address. Pure: what must be stored comes out as [`Record`]s.

mod band;
mod block;
pub mod class;
mod ledger;
mod load;
#[cfg(test)]
mod model_test;
pub mod pool;
mod record;
pub mod scope;
pub mod sizing;
pub mod supply;

pub use block::{Block, static_band_len};
pub use ledger::Ledger;
pub use load::{Load, PodName, PodNeed, Pods};
pub use record::{Journal, Record, RecordId, Usage};
