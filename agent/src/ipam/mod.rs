//! Who holds which address. Pure: what must be stored comes out as [`Record`]s.

mod band;
mod block;
pub mod class;
mod ledger;
#[cfg(test)]
mod model_test;
pub mod pool;
mod record;
pub mod scope;
pub mod sizing;

pub use block::{Block, static_band_len};
pub use ledger::Ledger;
pub use record::{Journal, Record, RecordId};
