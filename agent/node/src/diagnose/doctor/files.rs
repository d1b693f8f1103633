//! What the doctor learns from files. CNI configurations can hold credentials, so only names leave this module.

use std::{fs, path::Path};

use berth_policy::masquerade::is_like_config_name;
use berth_proto::config_files;
use serde::Serialize;

use crate::cni_install::others::{Summary, is_config};

const MAX_FILES: usize = 64;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CniConfig {
    pub path: String,
    pub plugins: Vec<String>,
    /// See [`Summary::calls_berth`].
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
        let path = folder.join(name);
        let Summary { plugins, calls_berth } = Summary::read(&path);
        CniConfig { path: path.display().to_string(), plugins, calls_berth }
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
