//! Builds the last release from the repository's history, for the tests of upgrade and rollback.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, say, target_dir, workspace};
use crate::{dist, tools};

const COMMIT: &str = "c50b050";

/// The folder of its `berth`, `berth-cni` and `berth.yaml`.
pub fn binaries() -> Result<PathBuf> {
    let folder = tools::cache()?.join(format!("released-{COMMIT}"));
    let manifest = folder.join("berth.yaml");
    if manifest.exists() {
        return Ok(folder);
    }
    say(format!("building the release of commit {COMMIT} into {}", folder.display()));
    let work = tempfile::tempdir()?;
    let archive = work.path().join("source.tar");
    let archived =
        Command::new("git").current_dir(workspace()).args(["archive", COMMIT, "--output"]).arg(&archive).run();
    archived.context("the upgrade tests need the repository's history; run `git fetch --unshallow`")?;
    Command::new("tar").current_dir(&work).arg("-xf").arg(&archive).run()?;
    // The dependencies that the two share are compiled once, and the binaries in target/debug stay.
    let mut build = dist::build_beside_tests();
    build
        .current_dir(&work)
        .env("CARGO_BUILD_BUILD_DIR", target_dir())
        .env("CARGO_TARGET_DIR", work.path().join("out"));
    // Cargo would take the release's own crates for today's, since it goes by relative paths and file times.
    for package in ["berth", "berth-ebpf-types"] {
        build.arg(format!("--config=profile.dev.package.{package}.codegen-units=128"));
    }
    build.run()?;
    fs::create_dir_all(&folder)?;
    for program in ["berth", "berth-cni"] {
        fs::copy(work.path().join("out/debug").join(program), folder.join(program))?;
    }
    fs::copy(work.path().join("deploy/berth.yaml"), manifest)?;
    Ok(folder)
}
