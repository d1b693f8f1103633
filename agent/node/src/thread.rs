//! Starts the agent's long-lived threads.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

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

/// The next message, or None once `due` has come. It fails if every sender has gone.
pub fn receive_until<M>(inbox: &Receiver<M>, due: Option<Instant>) -> Result<Option<M>> {
    match inbox.recv_timeout(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()))) {
        Err(RecvTimeoutError::Timeout) => Ok(None),
        received => Ok(Some(received?)),
    }
}
