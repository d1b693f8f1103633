//! Runs the datapath tests on Debian's 6.1 kernel, which has clsact but no TCX, in QEMU.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, as_root, say, which};
use crate::{dist, released, suites, tools};

const PASSED: &str = "test-kernel: every suite passed";

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this.
    filter: Option<String>,
    /// The suites to run. The machine has cgroup v2, so `cluster` also tries the harness on that.
    #[arg(long = "suite", value_name = "NAME", default_values = ["ebpf", "fastpath"])]
    suites: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "test-kernel boots an x86-64 machine on this machine's programs");
    tools::for_namespace_tests()?;
    tools::programs(&[
        ("qemu-system-x86_64", "qemu-system-x86"),
        ("busybox", "busybox-static"),
        ("cpio", "cpio"),
        ("depmod", "kmod"),
    ])?;
    let (kernel, release) = debian_kernel()?;
    let binaries = dist::binaries()?;

    let built = suites::build()?;
    // No udev runs to load these on demand.
    let mut job = format!("uname -r\nmodprobe -a tun nf_nat_ftp\nexport BERTH_BIN_DIR={}\nfailed=\n", quote(&binaries));
    job += &format!("export BERTH_RELEASED_DIR={}\n", quote(released::binaries()?));
    job += &format!("export BERTH_FRR_DIR={}\n", quote(tools::frr()?));
    job += &format!("export BERTH_NEW_NFT={}\n", quote(tools::new_nft()?));
    if args.suites.iter().any(|name| name == "cluster") {
        job += &format!("export BERTH_KUBERNETES_DIR={}\n", quote(tools::for_cluster_tests()?));
    }
    for name in &args.suites {
        let suite = built.iter().find(|suite| suite.black_box && suite.name == *name);
        let suite = suite.with_context(|| format!("there is no suite `{name}` in tests/tests"))?;
        let filter = args.filter.as_deref().map(quote).unwrap_or_default();
        job += &format!(
            "cd {} && {} --test-threads=2 {filter} || failed=1\n",
            quote(&suite.folder),
            quote(&suite.program)
        );
    }
    job += &format!("[ -n \"$failed\" ] || echo '{PASSED}'\n");

    let scratch = tempfile::tempdir()?;
    let image = kernel.join(format!("boot/vmlinuz-{release}"));
    // With a thread for each CPU, QEMU 7.2 can miss that the kernel has patched its own code, and then traps for ever.
    let accelerator = if kvm_boots(&image) { "kvm" } else { "tcg,thread=single" };
    say(format!("booting {release} with {accelerator}"));
    let mut machine = qemu(&image, accelerator, "7200", "quiet")
        .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap", "-initrd"])
        .arg(initramfs(scratch.path(), &kernel, &release, &job)?)
        .spawn()?;
    let mut passed = false;
    for line in BufReader::new(machine.stdout.take().expect("stdout is piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line.ends_with(PASSED);
        println!("{line}");
    }
    machine.wait()?;
    ensure!(passed, "the tests failed on {release}");
    Ok(())
}

fn quote(word: impl AsRef<Path>) -> String {
    format!("'{}'", word.as_ref().display().to_string().replace('\'', r"'\''"))
}

/// A machine with no network device, which ends on a panic or after `seconds`.
fn qemu(image: &Path, accelerator: &str, seconds: &str, options: &str) -> Command {
    let mut command = as_root("timeout", &[]);
    // Emulated vector instructions are slower than the plain code that libraries use without them.
    let cpu = if accelerator == "kvm" { "host" } else { "qemu64" };
    command.args(["--foreground", seconds, "qemu-system-x86_64", "-accel", accelerator, "-cpu", cpu, "-smp", "2"]);
    command.args(["-m", "4G", "-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]);
    command.args(["-append", &format!("console=ttyS0 panic=-1 mitigations=off {options}"), "-kernel"]).arg(image);
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    command
}

/// A `/dev/kvm` may open and still run no guest, as in some nested machines, so this boots one.
fn kvm_boots(image: &Path) -> bool {
    let output = qemu(image, "kvm", "20", "").output();
    output.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("Unable to mount root fs"))
}

/// Downloads and unpacks the newest 6.1 kernel that apt offers. Returns its folder and its release.
fn debian_kernel() -> Result<(PathBuf, String)> {
    let folder = tools::cache()?.join("linux-6.1");
    let complete = folder.join("release");
    if !complete.exists() {
        tools::apt_update()?;
        let names = Command::new("apt-cache").args(["pkgnames", "linux-image-6.1.0-"]).read()?;
        let number = |name: &str| name.strip_prefix("linux-image-6.1.0-")?.strip_suffix("-amd64")?.parse::<u32>().ok();
        let newest = names.lines().filter_map(number).max();
        let release =
            format!("6.1.0-{}-amd64", newest.context("apt offers no 6.1 kernel: this needs Debian 12's sources")?);
        say(format!("downloading Linux {release} into {}", folder.display()));
        tools::unpack(&format!("linux-image-{release}"), &folder)?;
        Command::new(which("depmod").context("no depmod")?).arg("-b").arg(&folder).arg(&release).run()?;
        fs::write(&complete, release)?;
    }
    Ok((folder, fs::read_to_string(complete)?))
}

/// Just enough to mount the host's root and run `job` on it.
fn initramfs(scratch: &Path, kernel: &Path, release: &str, job: &str) -> Result<PathBuf> {
    let root = scratch.join("root");
    fs::create_dir_all(root.join("bin"))?;
    fs::create_dir(root.join("modules"))?;
    let busybox = which("busybox").context("no busybox")?;
    ensure!(
        berth_image::libraries(&busybox)?.is_empty(),
        "{} is not static: install busybox-static",
        busybox.display()
    );
    fs::copy(busybox, root.join("bin/busybox"))?;
    fs::write(root.join("job"), job)?;
    fs::write(root.join("init"), include_str!("kernel-init.sh"))?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::write(root.join("modules/source"), kernel.join("lib/modules").as_os_str().as_encoded_bytes())?;

    let mut modprobe = Command::new(which("modprobe").context("no modprobe")?);
    modprobe.args(["--show-depends", "--all", "-S", release, "-d"]).arg(kernel);
    let order = modprobe.args(["virtio_pci", "9pnet_virtio", "9p", "overlay"]).read()?;
    let mut seen = std::collections::HashSet::new();
    for module in order.lines().filter_map(|line| Some(line.strip_prefix("insmod ")?.trim())) {
        if seen.insert(module) {
            fs::copy(module, root.join(format!("modules/{:02}.ko", seen.len())))?;
        }
    }
    let archive = scratch.join("initramfs");
    let mut cpio = Command::new("sh");
    cpio.args(["-c", "find . | cpio --quiet -o -H newc"]).current_dir(&root).stdout(File::create(&archive)?).read()?;
    Ok(archive)
}
