//! What the doctor learns from files. CNI configurations can hold credentials, so only names leave this module.

use std::{
    fs::{self, OpenOptions},
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use serde::Serialize;
use serde_json::Value;

use crate::{cni::install::is_config, dataplane::config_files, model::clip};

const MAX_FILES: usize = 64;
const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CniConfig {
    pub path: String,
    pub plugins: Vec<String>,
    /// It names berth's plugin or its configuration, as Multus's does when it delegates.
    pub calls_berth: bool,
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| entry.path().is_file());
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// In the order in which a runtime tries them.
pub fn cni_configs(folder: &Path) -> Vec<CniConfig> {
    let read = |name: String| {
        let (path, mut text) = (folder.join(name), String::new());
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        _ = file.and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text));
        let config: Value = serde_json::from_str(&text).unwrap_or_default();
        let entries = config["plugins"].as_array().into_iter().flatten().chain([&config]);
        CniConfig {
            path: path.display().to_string(),
            plugins: entries.filter_map(|entry| Some(clip(entry["type"].as_str()?, 40).into())).take(8).collect(),
            calls_berth: ["\"berth-cni\"", "berth.conflist\"", "\"berth\""].iter().any(|name| text.contains(name)),
        }
    };
    names(folder).into_iter().filter(|name| is_config(name)).take(MAX_FILES).map(read).collect()
}

/// Files beside the masquerade config that seem meant to be it.
pub fn lookalikes(config: &Path) -> Vec<String> {
    let is_alike = |name: &String| {
        let name = name.to_lowercase();
        !name.starts_with('.') && (name.split('.').next() == Some("config") || is_like_config_name(&name))
    };
    let folder = config_files::folder(config);
    let alike = names(folder).into_iter().filter(is_alike).take(MAX_FILES);
    alike.map(|name| folder.join(name).display().to_string()).collect()
}

/// Whether someone who chose this name probably meant `ip-masq-agent`.
pub fn is_like_config_name(name: &str) -> bool {
    name.replace("dnsmasq", "").contains("masq") || strsim::damerau_levenshtein(name, "ip-masq-agent") <= 2
}
