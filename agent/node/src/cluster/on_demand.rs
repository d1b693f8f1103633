//! Work that runs only while something asks for it.

use std::future::pending;

use tokio::sync::watch;

/// Runs `work` for what `wanted` picks, and ends it when that changes.
pub async fn while_wanted<T, W: Copy + PartialEq>(
    mut source: watch::Receiver<T>,
    wanted: impl Fn(&T) -> Option<W>,
    work: impl AsyncFn(W),
) {
    loop {
        let current = wanted(&source.borrow_and_update());
        let working = async {
            if let Some(current) = current {
                work(current).await;
            }
            pending().await
        };
        tokio::select! {
            () = working => {}
            changed = source.wait_for(|it| wanted(it) != current) => if changed.is_err() { return },
        }
    }
}
