//! Puts the plugin and its network configuration on the host, and keeps them there.

mod conflist;
mod files;
mod installer;
pub mod keep;
mod names;
pub mod others;

pub use installer::Installer;
pub use names::USUAL_CONF_DIR;
pub use others::is_config;
