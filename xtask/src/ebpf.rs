//! Builds the eBPF object. It is committed with a digest of its sources, so that users need no LLVM.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::shell::{self, Run, cargo, files_below, say, target_dir, workspace};
use crate::tools;

const OBJECT: &str = "agent/dataplane/src/fastpath/berth.bpf.o";
const DIGEST: &str = "agent/dataplane/src/fastpath/berth.bpf.sha256";
const TARGET: &str = "bpfel-unknown-none";

pub fn run() -> Result<()> {
    let object = build()?;
    let path = workspace().join(OBJECT);
    fs::create_dir_all(path.parent().expect("the object is in a folder"))?;
    // An untouched file spares the agent a rebuild.
    if fs::read(&path).ok().as_ref() != Some(&object) {
        fs::write(&path, &object)?;
    }
    fs::write(workspace().join(DIGEST), digest(&workspace().join("ebpf"))? + "\n")?;
    say(format!("wrote {OBJECT} ({} bytes) and its digest", object.len()));
    Ok(())
}

/// Fails if the sources have changed since the committed object was built.
pub fn check_digest() -> Result<()> {
    let recorded = fs::read_to_string(workspace().join(DIGEST)).unwrap_or_default();
    let fresh = recorded.trim() == digest(&workspace().join("ebpf"))?;
    ensure!(fresh, "{OBJECT} is older than ebpf/: run `cargo xtask ebpf` and commit what it writes");
    Ok(())
}

/// Puts the committed object back when dropped.
pub struct Rebuilt {
    committed: Option<Vec<u8>>,
}

/// Builds the object from source and has it stand in for the committed one, whose bytes may differ
/// with the compiler or the checkout's path.
pub fn rebuild_in_place() -> Result<Rebuilt> {
    let (path, object) = (workspace().join(OBJECT), build()?);
    let committed = fs::read(&path).with_context(|| format!("cannot read {OBJECT}"))?;
    if committed == object {
        say("the rebuilt object equals the committed one");
        return Ok(Rebuilt { committed: None });
    }
    say("the rebuilt object differs from the committed one, and replaces it until the tests end");
    shell::outlive_interrupts()?;
    let rebuilt = Rebuilt { committed: Some(committed) };
    fs::write(path, object)?;
    Ok(rebuilt)
}

impl Drop for Rebuilt {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.committed.take().map(|object| fs::write(workspace().join(OBJECT), object)) {
            say(format!("cannot put {OBJECT} back: {error}"));
        }
    }
}

/// `cargo SUBCOMMAND` on the eBPF crate, with paths remapped so that the object names none of this machine's.
pub fn cargo_bpf(subcommand: &str) -> Result<Command> {
    let (library, linker) = (tools::rust_src()?, tools::bpf_linker()?);
    let mut flags = ["-Cdebuginfo=2", "-Clink-arg=--btf"].map(String::from).to_vec();
    flags.push(format!("--cfg=bpf_target_arch=\"{}\"", env::consts::ARCH));
    flags.push(format!("-Clinker={}", linker.display()));
    // The last match wins, so the wider prefixes come first.
    for (from, to) in [(cargo_home()?, "/cargo"), (workspace().into(), "/berth"), (target_dir(), "/target")] {
        flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    }
    flags.push(format!("--remap-path-prefix={}=/rust", library.display()));

    let mut command = cargo();
    command
        .current_dir(workspace().join("ebpf"))
        // Building `core` is unstable, and no `core` for this target is shipped.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        // aya-ebpf's build script looks for the linker on PATH.
        .env("PATH", format!("{}:{}", linker.with_file_name("").display(), env::var("PATH")?))
        .args([subcommand, "--release", "--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(target_dir().join("ebpf"));
    Ok(command)
}

fn cargo_home() -> Result<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    home.context("neither CARGO_HOME nor HOME is set")
}

fn build() -> Result<Vec<u8>> {
    let mut command = cargo_bpf("build")?;
    say("building the eBPF programs");
    command.args(["--bin", "berth-ebpf"]).run()?;
    let built = target_dir().join("ebpf").join(TARGET).join("release/berth-ebpf");
    // The kernel reads BTF, which stays. DWARF is most of the file and nothing reads it.
    let stripped = built.with_extension("o");
    Command::new(tools::llvm_bin()?.join("llvm-objcopy")).arg("--strip-debug").args([&built, &stripped]).run()?;
    let object = fs::read(&stripped)?;
    for local in [workspace(), &cargo_home()?, &tools::cache()?] {
        let needle = format!("{}/", local.display());
        let named = local != Path::new("/berth") && object.windows(needle.len()).any(|w| w == needle.as_bytes());
        ensure!(!named, "the eBPF object names {needle}, a path of this machine");
    }
    Ok(object)
}

/// A digest of the names and contents of the sources and manifests below `root`.
fn digest(root: &Path) -> Result<String> {
    let mut files = files_below(root)?;
    files.retain(|path| path.extension().is_some_and(|kind| kind == "rs" || kind == "toml" || kind == "lock"));
    let mut digest = Sha256::new();
    for file in files {
        let content = fs::read(&file)?;
        digest.update(format!("{} {}\n", file.strip_prefix(root)?.display(), content.len()));
        digest.update(content);
    }
    Ok(format!("{:x}", digest.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_follows_sources_and_ignores_builds() -> Result<()> {
        let root = tempfile::tempdir()?;
        let root = root.path();
        fs::write(root.join("main.rs"), "one")?;
        let first = digest(root)?;
        fs::create_dir(root.join("target"))?;
        fs::write(root.join("target/generated.rs"), "built")?;
        assert_eq!(digest(root)?, first);
        fs::write(root.join("main.rs"), "two")?;
        let edited = digest(root)?;
        assert_ne!(edited, first);
        fs::rename(root.join("main.rs"), root.join("lib.rs"))?;
        assert_ne!(digest(root)?, edited);
        Ok(())
    }
}
