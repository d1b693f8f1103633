//! Starts the agent's long-lived threads.

use anyhow::{Context, Result};

/// Starts a thread that the agent cannot do without. If it fails, the agent exits, to be restarted.
pub fn spawn(name: &'static str, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let run = move || {
        if let Err(error) = work() {
            tracing::error!("the {name} thread failed: {error:#}");
            std::process::exit(1);
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop).context("cannot start a thread")
}
