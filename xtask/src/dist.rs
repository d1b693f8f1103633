//! Builds what is shipped: two static binaries, the kubectl plugin and the image.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use berth_image::Image;

use crate::shell::{Run, cargo, rustc_info, say, target_dir};

const IMAGE: &str = concat!("berth.dev/berth:", env!("CARGO_PKG_VERSION"));
const PROGRAMS: [&str; 2] = ["berth", "berth-cni"];
/// The agent's crates whose speed matters to the tests.
const CRATES: [&str; 7] =
    ["berth-api", "berth-controller", "berth-dataplane", "berth-ipam", "berth-node", "berth-policy", "berth-proto"];

#[derive(clap::Args, Default)]
pub struct Args {
    /// Pack the berth and berth-cni in this folder, static or not, and build nothing.
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
}

/// Fills `target/dist` and returns its path.
pub fn run(args: Args) -> Result<PathBuf> {
    let built = match args.bin_dir {
        Some(folder) => folder,
        None => build()?,
    };
    let dist = target_dir().join("dist");
    fs::create_dir_all(&dist)?;
    for program in PROGRAMS {
        // A program that is running can be replaced, but not overwritten.
        let (source, partial) = (built.join(program), dist.join("partial"));
        fs::copy(&source, &partial).with_context(|| format!("cannot copy {}", source.display()))?;
        fs::rename(partial, dist.join(program))?;
    }
    // Under this name the same program is the kubectl plugin.
    let plugin = dist.join("kubectl-berth");
    _ = fs::remove_file(&plugin);
    symlink("berth", &plugin).with_context(|| format!("cannot make {}", plugin.display()))?;
    pack(&dist)?;
    for name in PROGRAMS.into_iter().chain(["berth-image.tar"]) {
        let path = dist.join(name);
        say(format!("wrote {} ({:.1} MiB)", path.display(), path.metadata()?.len() as f64 / 1_048_576.0));
    }
    Ok(dist)
}

/// The folder of the binaries to test: `$BERTH_BIN_DIR`, or else a fresh `target/dist`.
pub fn binaries() -> Result<PathBuf> {
    match std::env::var_os("BERTH_BIN_DIR") {
        Some(folder) => fs::canonicalize(&folder).with_context(|| format!("BERTH_BIN_DIR is {}", folder.display())),
        None => run(Args::default()),
    }
}

/// The same for `cargo xtask test`, where `$BERTH_QUICK_BUILD` spares a second build of every dependency.
pub fn binaries_for_tests() -> Result<PathBuf> {
    if !is_quick() || std::env::var_os("BERTH_BIN_DIR").is_some() {
        return binaries();
    }
    say("building the binaries on the tests' dependencies");
    let optimised = CRATES.map(|name| format!("--config=profile.dev.package.{name}.opt-level='s'"));
    build_beside_tests().args(optimised).arg("--config=profile.dev.package.berth.strip=true").run()?;
    run(Args { bin_dir: Some(target_dir().join("debug")) })
}

fn is_quick() -> bool {
    std::env::var_os("BERTH_QUICK_BUILD").is_some_and(|value| !value.is_empty())
}

/// A debug build of the two programs that reuses the dependencies of the tests' build.
pub fn build_beside_tests() -> Command {
    let mut command = cargo();
    // With the workspace and its examples selected, dependencies get the same features as for tests.
    command.args(["build", "--locked", "--workspace", "--examples"]).args(PROGRAMS.map(|name| format!("--bin={name}")));
    command
}

/// A release build in the background, which ends when this is dropped.
pub struct HeadStart(Child);

/// Most of a release build uses one core, so it shares the machine well. [`binaries`] waits for it on cargo's
/// lock, and reports its errors by building again.
pub fn head_start() -> Result<Option<HeadStart>> {
    if is_quick() || std::env::var_os("BERTH_BIN_DIR").is_some() {
        return Ok(None);
    }
    say("starting the release build in the background");
    Ok(Some(HeadStart(release_build()?.stdin(Stdio::null()).stderr(Stdio::null()).spawn()?)))
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn release_build() -> Result<Command> {
    let mut command = cargo();
    // Naming the target keeps crt-static away from procedural macros, which cannot be static.
    command.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static").args([
        "build",
        "--release",
        "--locked",
        "--package",
        "berth",
        "--bins",
        "--target",
        &rustc_info("host")?,
    ]);
    Ok(command)
}

fn build() -> Result<PathBuf> {
    say("building static release binaries");
    release_build()?.run()?;
    let built = target_dir().join(rustc_info("host")?).join("release");
    for program in PROGRAMS {
        let libraries = berth_image::libraries(&built.join(program))?;
        ensure!(libraries.is_empty(), "{program} is not static: it needs {libraries:?}");
    }
    Ok(built)
}

fn pack(dist: &Path) -> Result<()> {
    // An ip-masq-agent DaemonSet works with only its image changed, whether or not it names the command.
    Image::new(IMAGE, &["/ip-masq-agent"])
        .link("/ip-masq-agent", "usr/bin/berth")
        .program("/usr/bin/berth", &dist.join("berth"))?
        .program("/usr/bin/berth-cni", &dist.join("berth-cni"))?
        .folder("/run")
        // Runtimes name a pod's namespace as /var/run/netns/NAME.
        .link("/var/run", "/run")
        .write(&dist.join("berth-image.tar"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manifests_name_the_image_that_is_built() {
        for manifest in [include_str!("../../deploy/berth.yaml"), include_str!("../../deploy/masquerade-only.yaml")] {
            let images: Vec<_> = manifest.lines().filter_map(|line| line.trim().strip_prefix("image: ")).collect();
            assert!(!images.is_empty() && images.iter().all(|image| *image == IMAGE), "{images:?}");
        }
    }
}
