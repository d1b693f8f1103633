//! The workspace's test binaries, and what they and the benchmarks need in order to run.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use crate::shell::{Run, cargo, rerun_as_root, say, workspace};
use crate::{dist, tools};

/// One test binary.
pub struct Suite {
    pub name: String,
    pub program: PathBuf,
    /// The folder of its package, where cargo would run it.
    pub folder: PathBuf,
    /// Whether it is one of the black-box suites, which need root.
    pub black_box: bool,
}

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Unit,
    Namespace,
    Cluster,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unit => "unit",
            Self::Namespace => "namespace",
            Self::Cluster => "cluster",
        }
    }
}

impl Suite {
    pub fn stage(&self) -> Stage {
        match self.name.as_str() {
            _ if !self.black_box => Stage::Unit,
            "cluster" | "claims" | "controller" | "egress" | "network_policy" | "paths" | "scheduling" | "install" => {
                Stage::Cluster
            }
            _ => Stage::Namespace,
        }
    }
}

/// Runs this command again as root, with the binaries and tools of the namespace suites.
pub fn rerun_in_lab() -> Result<()> {
    tools::for_namespace_tests()?;
    rerun_as_root(&[("BERTH_BIN_DIR", dist::binaries()?.as_os_str())])
}

/// The same, with those of the cluster suites.
pub fn rerun_with_cluster() -> Result<()> {
    rerun_with_cluster_and(&[])
}

pub fn rerun_with_cluster_and(variables: &[(&str, &OsStr)]) -> Result<()> {
    tools::for_namespace_tests()?;
    let (binaries, kubernetes) = (dist::binaries()?, tools::for_cluster_tests()?);
    let folders = [("BERTH_BIN_DIR", binaries.as_os_str()), ("BERTH_KUBERNETES_DIR", kubernetes.as_os_str())];
    rerun_as_root(&[&folders, variables].concat())
}

/// Builds them all at once, so that dependencies are compiled once.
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
        black_box: folder == workspace().join("tests") && message["target"]["kind"][0] == "test",
    })
}
