//! The names of berth's files in the runtime's folders.

/// Where runtimes look for network configurations unless they are told otherwise.
pub const USUAL_CONF_DIR: &str = "/etc/cni/net.d";
pub const PLUGIN: &str = "berth-cni";
/// Ahead of the usual plugins' files and behind Multus's: runtimes use the first by name.
pub const CONFLIST: &str = "04-berth.conflist";
