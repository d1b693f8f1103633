//! What the network configurations beside berth's do. They can hold credentials, so only names leave this module.

use std::path::Path;

use berth_proto::{clip, notice::Notice};
use serde_json::Value;

use super::{
    conflist::without_bom,
    files::read_config,
    names::{CONFLIST, PLUGIN},
};

/// The way out when Multus has another default network.
pub const MULTUS_CURE: &str = "make berth's conflist Multus's default network: restart Multus's pod if it picks \
                               the first file by name, or else set its clusterNetwork";

/// Whether a runtime takes a file of this name for a network configuration.
pub fn is_config(name: &str) -> bool {
    [".conf", ".conflist", ".json"].iter().any(|ending| name.ends_with(ending))
}

pub fn is_multus(plugin: &str) -> bool {
    ["multus", "multus-shim"].contains(&plugin)
}

pub struct Summary {
    /// Empty if the file cannot be read.
    pub plugins: Vec<String>,
    /// It names berth's plugin or configuration, or is Multus's and names no other default network.
    pub calls_berth: bool,
}

impl Summary {
    pub fn read(path: &Path) -> Self {
        let bytes = read_config(path).unwrap_or_default();
        let config: Value = serde_json::from_slice(without_bom(&bytes)).unwrap_or_default();
        let entries = || config["plugins"].as_array().into_iter().flatten().chain([&config]);
        let text = String::from_utf8_lossy(&bytes);
        let names_berth =
            [format!("\"{PLUGIN}\""), "berth.conflist\"".into(), "\"berth\"".into()].iter().any(|it| text.contains(it));
        let is_open_multus = |entry: &Value| entry["type"].as_str().is_some_and(is_multus) && !names_a_default(entry);
        Self {
            plugins: entries().filter_map(|entry| Some(clip(entry["type"].as_str()?, 40).into())).take(8).collect(),
            calls_berth: names_berth || entries().any(is_open_multus),
        }
    }
}

/// A `clusterNetwork` that is not a file names a NetworkAttachmentDefinition or a folder, which may well be berth's.
fn names_a_default(multus: &Value) -> bool {
    multus["delegates"][0].is_object() || multus["clusterNetwork"].as_str().is_some_and(is_config)
}

/// Says so if the runtime prefers a configuration in `folder` that does not lead to berth.
pub fn preferred(folder: &Path) -> Option<Notice> {
    let entries = folder.read_dir().ok()?.flatten().filter(|entry| !entry.path().is_dir());
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    let first = names.filter(|name| is_config(name)).min().filter(|first| first.as_str() < CONFLIST)?;
    let summary = Some(Summary::read(&folder.join(&first))).filter(|it| !it.calls_berth)?;
    let cure = if summary.plugins.iter().any(|it| is_multus(it)) { MULTUS_CURE } else { "remove it" };
    let cause =
        format!("the runtime uses {first} in {} before {CONFLIST}, and it does not call berth", folder.display());
    Some(Notice::with_cure(cause, cure).fault())
}
