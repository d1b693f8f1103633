//! `berth history`, on nodes with no API server.

mod addresses;
mod flows;

use std::fmt::Display;

use berth_tests::lab::{Node, Run, unix_time};
use serde_json::Value;

/// The entries and the gaps.
#[track_caller]
fn ask(node: &Node, arguments: impl Display) -> [Vec<Value>; 2] {
    let answer: Value =
        serde_json::from_str(&node.berth(&format!("history -o json --with-gaps {arguments}")).run()).unwrap();
    ["entries", "gaps"].map(|key| answer[key].as_array().unwrap().clone())
}

/// The pods' names, from an answer that has no gap.
#[track_caller]
fn named(node: &Node, arguments: impl Display) -> Vec<String> {
    let [entries, gaps] = ask(node, &arguments);
    assert!(gaps.is_empty(), "{arguments}: {gaps:?}");
    entries.iter().map(|it| it["pod"].as_str().unwrap_or("unknown").replace("default/", "")).collect()
}

/// The argument that asks about this moment.
fn at_this_time() -> String {
    format!("--at={}", unix_time())
}
