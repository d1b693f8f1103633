//! Loads the eBPF programs, and keeps their maps pinned so that they outlive the agent.

mod hooks;
mod maps;
mod programs;
mod sweep;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{MapInfo, MapType},
    util::KernelVersion,
};
use berth_ebpf_types::{Bucket, LAYOUT, Notes, Traffic, V4, V6};
pub use hooks::{Device, Hook, Hooks, is_own_filter, is_shaped, qdisc_note, unhook};
pub use maps::Maps;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use programs::{PROGRAMS, program};

static OBJECT: &[u8] = aya::include_bytes_aligned!("berth.bpf.o");

/// The most pods whose traffic is counted.
const MAX_COUNTED: u32 = 16_384;

#[derive(Clone, Debug)]
pub struct Settings {
    pub bpffs: PathBuf,
    /// The bit of the packet mark that the rules and the programs share.
    pub mark: u32,
    /// How many IPv6 leases there can be: a power of two, at least 2. IPv4's are half the size, and twice as many.
    pub flows: u32,
    /// None picks by the kernel's version.
    pub hook: Option<Hook>,
}

/// The folder of berth's pins.
pub fn pins(bpffs: &Path) -> PathBuf {
    bpffs.join("berth")
}

pub fn load(settings: &Settings) -> Result<(Hooks, Maps)> {
    let bpffs = settings.bpffs.display();
    ensure!(
        statfs(&settings.bpffs).is_ok_and(|stats| stats.filesystem_type() == BPF_FS_MAGIC),
        "{bpffs} is not a BPF file system; run `mount -t bpf bpf {bpffs}` on the node"
    );
    let root = pins(&settings.bpffs);
    let maps = root.join(format!("maps-{LAYOUT}-{}", settings.flows));
    // Leases are only a cache, so maps that do not fit are replaced. The old programs keep theirs until they are swapped.
    let mut ebpf = load_with(settings, &maps).or_else(|_| {
        _ = fs::remove_dir_all(&maps);
        load_with(settings, &maps).context("this kernel cannot run the fast path's programs")
    })?;
    for entry in fs::read_dir(&root)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with("maps-") && entry.path() != maps {
            fs::remove_dir_all(entry.path())?;
        }
    }
    let has_tcx = || KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0));
    let hook = settings.hook.unwrap_or_else(|| if has_tcx() { Hook::Tcx } else { Hook::Clsact });
    let maps = Maps::take(&mut ebpf)?;
    Ok((Hooks::new(ebpf, hook, root)?, maps))
}

fn load_with(settings: &Settings, maps: &Path) -> Result<Ebpf> {
    fs::create_dir_all(maps).with_context(|| format!("cannot create {}", maps.display()))?;
    let buckets = settings.flows / 2;
    let [mask4, mask6] = [2 * buckets - 1, buckets - 1];
    let mut loader = EbpfLoader::new();
    // The programs read no kernel structure, so they need no relocation against the kernel's types.
    loader.btf(None).override_global("MARK", &settings.mark, true);
    loader.override_global("BUCKET_MASK", &mask6, true).override_global("BUCKET_MASK4", &mask4, true);
    loader
        .map_max_entries("LEASES4", 2 * buckets)
        .map_max_entries("LEASES6", buckets)
        .map_max_entries("TRAFFIC", MAX_COUNTED);
    for (name, kind, value_size, entries) in map_layouts(buckets) {
        let pin = maps.join(name);
        // aya reuses a pinned map without checking its layout, and the verifier accepts any value that is large enough.
        if let Ok(map) = MapInfo::from_pin(&pin) {
            let found = (map.map_type()?, map.key_size(), map.value_size() as usize, map.max_entries());
            // The first release's IPv4 leases go this way. The other maps stay, and with them the counters.
            if found != (kind, 4, value_size, entries) {
                fs::remove_file(&pin)?;
            }
        }
        loader.map_pin_path(name, pin);
    }
    let mut ebpf = loader.load(OBJECT)?;
    for name in PROGRAMS {
        program(&mut ebpf, name)?.load().with_context(|| format!("cannot load {name}"))?;
    }
    Ok(ebpf)
}

/// Each map's name, type, value size and number of entries.
fn map_layouts(buckets: u32) -> [(&'static str, MapType, usize, u32); 8] {
    [
        ("LEASES4", MapType::Array, size_of::<Bucket<V4>>(), 2 * buckets),
        ("LEASES6", MapType::Array, size_of::<Bucket<V6>>(), buckets),
        ("NOTES4", MapType::PerCpuArray, size_of::<Notes<V4>>(), 1),
        ("NOTES6", MapType::PerCpuArray, size_of::<Notes<V6>>(), 1),
        ("EPOCH", MapType::Array, size_of::<u64>(), 1),
        ("RESETS", MapType::PerCpuArray, size_of::<u64>(), 1),
        ("DROPS", MapType::PerCpuArray, size_of::<u64>(), 1),
        ("TRAFFIC", MapType::PerCpuHash, size_of::<Traffic>(), MAX_COUNTED),
    ]
}
