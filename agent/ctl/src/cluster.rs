//! The way to the cluster for a command.

use anyhow::Result;
use berth_controller::Api;

/// Runs `work` with a client of the cluster that `KUBECONFIG` or the pod's service account names.
pub fn with_api<T>(work: impl AsyncFnOnce(&Api) -> Result<T>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async { work(&Api::new().await?).await })
}
