//! Installs the programs that the commands need. What apt does not have goes into a cache outside the checkout.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{Run, as_root, cargo, rustc_info, say, which};

const BPF_LINKER: &str = "0.13.0";
const KUBERNETES: &str = "1.34.3";
const MICROMAMBA: &str = "https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0";

/// `$XDG_CACHE_HOME/berth`, by default `~/.cache/berth`.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = base.context("no folder for tools: set HOME or XDG_CACHE_HOME")?.join("berth");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache)
}

/// Installs what the namespace tests and the demo run.
pub fn for_namespace_tests() -> Result<()> {
    programs(&[
        ("/usr/lib/cni/ptp", "containernetworking-plugins"),
        ("bpftool", "bpftool"),
        ("conntrack", "conntrack"),
        ("ethtool", "ethtool"),
        ("ip", "iproute2"),
        ("iptables", "iptables"),
        ("nft", "nftables"),
        ("sysctl", "procps"),
    ])
}

/// Installs what a cluster needs beyond that, and returns the folder of etcd and the Kubernetes programs.
pub fn for_cluster_tests() -> Result<PathBuf> {
    programs(&[("busybox", "busybox-static"), ("containerd", "containerd"), ("openssl", "openssl"), ("runc", "runc")])?;
    let parts = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
    Ok(conda(&format!("kubernetes-{KUBERNETES}"), &[&parts[0], &parts[1], &parts[2], "etcd"])?.join("bin"))
}

/// The folder of helm, actionlint and cargo-deny.
pub fn for_lint() -> Result<PathBuf> {
    Ok(conda("linters", &["kubernetes-helm=4", "actionlint", "cargo-deny"])?.join("bin"))
}

/// Installs the browser for the status page.
pub fn for_status_tests() -> Result<()> {
    programs(&[("chromium", "chromium")])
}

/// The folder of Prometheus and promtool, unpacked, since installing them would start a server.
pub fn prometheus() -> Result<PathBuf> {
    Ok(unpacked("prometheus")?.join("usr/bin"))
}

/// Installs iperf3 and wrk, and returns the path of nginx, unpacked for the same reason.
pub fn for_load() -> Result<PathBuf> {
    programs(&[("iperf3", "iperf3"), ("wrk", "wrk")])?;
    Ok(unpacked("nginx")?.join("usr/sbin/nginx"))
}

/// The folder of Debian's FRR, unpacked, since installing it would start its daemons.
pub fn frr() -> Result<PathBuf> {
    apt(&["libc-ares2", "libcap2", "libjson-c5", "libyang2"])?;
    unpacked("frr")
}

/// The folder of Debian's BIRD, unpacked for the same reason.
pub fn bird() -> Result<PathBuf> {
    apt(&["libssh-gcrypt-4"])?;
    Ok(unpacked("bird2")?.join("usr/sbin"))
}

/// The folder of FRR 10's daemons, which can announce a table other than the main one.
pub fn new_frr() -> Result<PathBuf> {
    let packages = "frr libyang3 libcap2 libjson-c5 liblua5.3-0 libprotobuf-c1 libunwind8 libxxhash0";
    from_trixie("frr", packages, &["usr/lib/frr/zebra", "usr/lib/frr/bgpd", "usr/lib/frr/bfdd"])
}

/// The path of nft 1.1.
pub fn new_nft() -> Result<PathBuf> {
    let packages = "nftables libnftables1 libnftnl11 libmnl0 libxtables12 libjansson4 libgmp10 libedit2";
    Ok(from_trixie("nft", packages, &["usr/sbin/nft"])?.join("nft"))
}

/// Unpacks Debian 13's packages from the mirror that apt uses. The folder has a script that starts each program.
fn from_trixie(name: &str, names: &str, programs: &[&str]) -> Result<PathBuf> {
    let folder = cache()?.join(format!("{name}-trixie"));
    let script_of = |program: &str| folder.join(Path::new(program).file_name().unwrap_or_default());
    if programs.iter().all(|program| script_of(program).exists()) {
        return Ok(folder);
    }
    say(format!("downloading Debian 13's {name} into {}", folder.display()));
    apt_update()?;
    let mirrors = Command::new("apt-get").args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).read()?;
    let mirror = mirrors.lines().next().with_context(|| format!("apt has no Debian mirror to take {name} from"))?;

    // Sources and lists of its own keep the machine's apt as it is.
    let scratch = tempfile::tempdir()?;
    let [sources, lists, packages] = ["sources.list", "lists", "packages"].map(|name| scratch.path().join(name));
    fs::write(
        &sources,
        format!("deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} trixie main\n"),
    )?;
    [&lists, &packages].into_iter().try_for_each(fs::create_dir)?;
    let apt = |verb| {
        let mut command = Command::new("apt-get");
        command.current_dir(&packages).args([verb, "-qq", "-oDir::Etc::SourceParts=-", "-oAcquire::Languages=none"]);
        command.arg(format!("-oDir::Etc::SourceList={}", sources.display()));
        command.arg(format!("-oDir::State::Lists={}", lists.display()));
        command.arg(format!("-oDir::Cache={}", scratch.path().display()));
        command
    };
    apt("update").run()?;
    apt("download").args(names.split(' ')).arg("libc6").run()?;
    for package in fs::read_dir(&packages)? {
        Command::new("dpkg-deb").arg("-x").args([&package?.path(), &folder]).run()?;
    }

    // They need a newer C library than the machine may have, and so that library's own loader.
    let libraries = format!("${{0%/*}}/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let loader = format!("\"{libraries}\"/ld-linux-* --library-path \"{libraries}:{libraries}/{name}\"");
    for program in programs {
        let partial = folder.join("partial");
        fs::write(&partial, format!("#!/bin/sh\nexec {loader} \"${{0%/*}}/{program}\" \"$@\"\n"))?;
        fs::set_permissions(&partial, fs::Permissions::from_mode(0o755))?;
        fs::rename(&partial, script_of(program))?;
    }
    Ok(folder)
}

fn unpacked(package: &str) -> Result<PathBuf> {
    let folder = cache()?.join(package);
    let complete = folder.join(".complete");
    if !complete.exists() {
        say(format!("downloading {package} into {}", folder.display()));
        apt_update()?;
        unpack(package, &folder)?;
        fs::write(complete, "")?;
    }
    Ok(folder)
}

/// Puts a Debian package's files into `folder`, without installing it.
pub fn unpack(package: &str, folder: &Path) -> Result<()> {
    let download = tempfile::tempdir()?;
    Command::new("apt-get").args(["download", "-qq", package]).current_dir(&download).run()?;
    let file = fs::read_dir(&download)?.next().context("apt downloaded nothing")??.path();
    Command::new("dpkg-deb").arg("-x").args([&file, folder]).run()
}

/// Installs the Debian package of each program (or absolute path) that is missing. One that came
/// from elsewhere will do, such as the containerd of Docker's packages.
pub fn programs(needs: &[(&str, &str)]) -> Result<()> {
    let missing = || needs.iter().filter(|(program, _)| which(program).is_none());
    apt(&missing().map(|(_, package)| *package).collect::<Vec<_>>())?;
    match missing().next() {
        Some((program, package)) => bail!("{program} is missing: Debian has it in the package {package}"),
        None => Ok(()),
    }
}

/// Installs those of the Debian packages that are missing.
pub fn apt(packages: &[&str]) -> Result<()> {
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(which("apt-get").is_some(), "there is no apt here: install what Debian calls {}", missing.join(", "));
    say(format!("installing with apt: {}", missing.join(" ")));
    apt_update()?;
    as_root("apt-get", &[("DEBIAN_FRONTEND", "noninteractive".as_ref())])
        .args(["-o", "DPkg::Lock::Timeout=600", "install", "-y", "-qq", "--no-install-recommends", "--no-remove"])
        .args(missing)
        .read()
        .map(drop)
}

/// Refreshes apt's lists. apt cannot be told to wait for their lock, so this tries a few times.
pub fn apt_update() -> Result<()> {
    let update = || as_root("apt-get", &[]).args(["update", "-qq"]).run();
    for _ in 0..5 {
        if update().is_ok() {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_secs(10));
    }
    update()
}

fn installed(package: &str) -> bool {
    let status = Command::new("dpkg-query").args(["-Wf", "${Status}", package]).output();
    status.is_ok_and(|output| output.stdout.ends_with(b"ok installed"))
}

fn micromamba() -> Result<PathBuf> {
    if let Some(program) = which("micromamba") {
        return Ok(program);
    }
    let program = cache()?.join("micromamba");
    if !program.exists() {
        programs(&[("curl", "curl"), ("update-ca-certificates", "ca-certificates")])?;
        let platform = if cfg!(target_arch = "aarch64") { "linux-aarch64" } else { "linux-64" };
        let (url, partial) = (format!("{MICROMAMBA}/micromamba-{platform}"), program.with_extension("partial"));
        say(format!("downloading {url}"));
        let downloaded = Command::new("curl").args(["-fsSL", &url, "-o"]).arg(&partial).run();
        downloaded.context("cannot download micromamba: install it and put it on PATH")?;
        fs::set_permissions(&partial, fs::Permissions::from_mode(0o755))?;
        fs::rename(&partial, &program)?;
    }
    Ok(program)
}

/// The prefix `name` in the cache, made from conda-forge's packages unless it is there and complete.
fn conda(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    let prefix = cache()?.join(name);
    let complete = prefix.join(".complete");
    if !complete.exists() {
        say(format!("installing {name} from conda-forge into {}", prefix.display()));
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        let mut create = Command::new(micromamba()?);
        create.args(["create", "-y", "-q", "--override-channels", "-c", "conda-forge", "-p"]).arg(&prefix);
        create.args(arguments).read()?;
        fs::write(complete, "")?;
    }
    Ok(prefix)
}

/// The `library` folder of this compiler's sources.
pub fn rust_src() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).read()?).join(LIBRARY);
    let release = rustc_info("release")?;
    let name = format!("rust-src-{release}");
    if !own.exists() && !cache()?.join(&name).exists() {
        say("installing rust-src with rustup");
        let added = Command::new("rustup").args(["component", "add", "rust-src"]).output();
        if !added.is_ok_and(|output| output.status.success()) {
            say("rustup could not add it");
        }
    }
    if own.exists() {
        return Ok(own);
    }
    Ok(conda(&name, &["--no-deps", &format!("rust-src={release}")])?.join(LIBRARY))
}

fn llvm_major() -> Result<String> {
    Ok(rustc_info("LLVM version")?.chars().take_while(char::is_ascii_digit).collect())
}

/// The programs of the LLVM release that this compiler uses.
pub fn llvm_bin() -> Result<PathBuf> {
    let llvm = llvm_major()?;
    apt(&[&format!("llvm-{llvm}"), &format!("llvm-{llvm}-dev"), &format!("libpolly-{llvm}-dev")])?;
    Ok(format!("/usr/lib/llvm-{llvm}/bin").into())
}

/// The path of `bpf-linker`.
pub fn bpf_linker() -> Result<PathBuf> {
    let (llvm, llvm_bin) = (llvm_major()?, llvm_bin()?);
    let root = cache()?.join(format!("bpf-linker-{BPF_LINKER}-llvm-{llvm}"));
    let program = root.join("bin/bpf-linker");
    if !program.exists() {
        say(format!("building bpf-linker {BPF_LINKER} into {}", root.display()));
        cargo()
            .env("PATH", format!("{}:{}", llvm_bin.display(), env::var("PATH")?))
            // LLVM does the work, and it is a shared library: optimising the wrapper only costs time.
            .args(["install", "--quiet", "--debug", "--locked", "--no-default-features"])
            .args(["bpf-linker", "--version", BPF_LINKER, "--features", &format!("llvm-{llvm}"), "--root"])
            .arg(&root)
            .run()?;
        ensure!(program.exists(), "cargo installed no {}", program.display());
    }
    Ok(program)
}
