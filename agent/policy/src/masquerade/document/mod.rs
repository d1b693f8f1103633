//! Reads YAML or JSON into a tree with line numbers. serde-saphyr parses; `go.rs` adds what Go's libraries, and so
//! ip-masq-agent, do differently.

mod errors;
mod go;
mod limits;
mod parser;
mod read;
mod tree;

pub use read::{all, first};
pub use tree::{Entry, Value, YamlNode};
