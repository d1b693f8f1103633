//! Keeps the plugin and its configuration installed.

use std::time::Duration;

use anyhow::Result;
use berth_proto::{
    condition::State,
    notice::{Part, Topic},
    reason::Reason,
    status::Drift,
};

use super::installer::Installer;
use crate::health::StatusRegistry;

const INSTALL_POLL: Duration = Duration::from_millis(500);

pub fn keep_installed(mut installer: Installer, status: &StatusRegistry) -> Result<()> {
    // The configuration makes the node Ready, so it waits until an ADD can succeed.
    while !status.is_only_pending("plugin") {
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut was_installed = false;
    loop {
        let outcome = installer.ensure().map_err(|error| format!("{error:#}"));
        for path in outcome.iter().flatten() {
            match was_installed {
                true => status.repaired(None, &Drift { kind: "files", what: format!("the file {}", path.display()) }),
                false => tracing::info!("installed {}", path.display()),
            }
        }
        was_installed |= outcome.is_ok();
        let failure = outcome.err();
        status.set_part(
            Part::Plugin,
            failure.as_ref().map_or_else(State::in_sync, |why| State::no(Reason::PluginMissing, why)),
        );
        status.set_pending("plugin", failure);
        status.set_notices(Topic::OtherNetwork, installer.other_network().into_iter().collect());
        status.set_notices(Topic::Conflist, installer.notices());
        std::thread::sleep(INSTALL_POLL);
    }
}
