//! Builds the workspace's test binaries, all at once so that dependencies are compiled once.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use crate::shell::{Run, cargo, say, workspace};

/// One test binary.
pub struct Suite {
    pub name: String,
    pub program: PathBuf,
    /// The folder of its package, where cargo would run it.
    pub folder: PathBuf,
    /// Whether it is one of the black-box suites, which need root.
    pub black_box: bool,
}

pub fn build() -> Result<Vec<Suite>> {
    say("building the tests");
    let arguments = ["test", "--workspace", "--locked", "--no-run", "--message-format=json-render-diagnostics"];
    let messages = cargo().args(arguments).read()?;
    let mut suites: Vec<_> = messages.lines().filter_map(|line| parse(&serde_json::from_str(line).ok()?)).collect();
    suites.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(suites)
}

fn parse(message: &Value) -> Option<Suite> {
    let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
    (message["profile"]["test"] == true).then_some(Suite {
        name: message["target"]["name"].as_str()?.into(),
        program: message["executable"].as_str()?.into(),
        folder: folder.into(),
        black_box: folder == workspace().join("tests"),
    })
}
