//! `kubectl berth`: the node commands from a workstation.

/// Whether this program was started under the plugin's name.
pub fn is_plugin() -> bool {
    std::env::args_os().next().is_some_and(|name| std::path::Path::new(&name).ends_with("kubectl-berth"))
}

pub fn run() -> anyhow::Result<()> {
    anyhow::bail!("kubectl berth is not built yet")
}
