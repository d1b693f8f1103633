//! What the black-box suites need, and the command that runs one as root.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use berth_tests::scenarios;

use crate::shell::{as_root, root_path};
use crate::suites::{Stage, Suite};
use crate::{dist, released, tools};

/// Environment variables that tell a suite where things are.
pub type Variables = Vec<(&'static str, OsString)>;

/// These upgrade from the last release, or roll back to it.
const WITH_RELEASE: [&str; 8] =
    ["coexistence", "controller", "egress", "fastpath", "history", "network_policy", "paths", "probes"];

/// Builds the binaries that these suites test.
pub fn build(suites: &[&Suite]) -> Result<Variables> {
    let mut variables = Variables::new();
    if suites.iter().any(|suite| suite.black_box) {
        variables.push(("BERTH_BIN_DIR", dist::binaries_for_tests()?.into()));
    }
    if suites.iter().any(|suite| WITH_RELEASE.contains(&suite.name.as_str())) {
        variables.push(("BERTH_RELEASED_DIR", released::binaries()?.into()));
    }
    Ok(variables)
}

/// Installs the other programs that a suite runs.
pub fn install(suite: &Suite) -> Result<Variables> {
    let mut variables = Variables::new();
    if suite.black_box {
        tools::for_namespace_tests()?;
    }
    if suite.stage() == Stage::Cluster {
        variables.push(("BERTH_KUBERNETES_DIR", tools::for_cluster_tests()?.into()));
    }
    let on_path = |folder: PathBuf| ("PATH", format!("{}:{}", folder.display(), root_path()).into());
    match suite.name.as_str() {
        "coexistence" => {
            variables.extend([("BERTH_FRR_DIR", tools::frr()?.into()), ("BERTH_NEW_NFT", tools::new_nft()?.into())]);
        }
        "controller" => variables.push(on_path(tools::prometheus()?)),
        "install" => variables.push(on_path(tools::for_lint()?)),
        "scheduling" => {
            variables
                .extend([("BERTH_BIRD_DIR", tools::bird()?.into()), ("BERTH_NEW_FRR_DIR", tools::new_frr()?.into())]);
        }
        "status" => tools::for_status_tests()?,
        _ => {}
    }
    Ok(variables)
}

/// Of each list of scenarios, the command runs those whose names contain `filter`.
pub fn command(suite: &Suite, variables: &Variables, filter: &str) -> Command {
    let variables = variables.iter().map(|(name, value)| (*name, value.as_os_str()));
    as_root(&suite.program, &variables.chain([(scenarios::SELECT, filter.as_ref())]).collect::<Vec<_>>())
}
