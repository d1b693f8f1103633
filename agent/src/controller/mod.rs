//! The one allocator of addresses to claims.
//!
//! Watches keep a [`World`], a pure [`plan`](plan::plan) turns it into writes, and a batch of those is sent before
//! the next plan. Any view may be stale and a second controller may be running, so each write is safe by itself:
//! it creates a name that is a lock, or compares a version, or first confirms a fact that cannot be undone.

pub mod admin;
mod api;
mod facts;
mod leader;
mod pacing;
mod plan;
#[cfg(test)]
mod simulation;
mod step;
mod world;

use std::{
    cell::RefCell,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::Result;
pub use api::Api;
use futures::{StreamExt, future::join_all, stream};
use jiff::Timestamp;
use kube::runtime::watcher::Event;
pub use leader::Election;
use pacing::Pacing;
use step::{Kind, Step};
use tokio::sync::Notify;
use world::World;

/// The most writes between two plans.
const BATCH: usize = 96;
const CONCURRENT_WRITES: usize = 16;
/// With nothing to wait for. It also bounds the harm of a jump of the clock.
const IDLE: Duration = Duration::from_secs(60);

/// Runs until the future is dropped, which is safe at any point.
pub async fn run(api: &Api) -> Result<()> {
    api.install_ipam_claims().await;
    let (world, changed) = (RefCell::new(World::default()), Notify::new());
    let watches = join_all(Kind::ALL.map(|kind| watch(api, kind, &world, &changed)));
    tokio::select! {
        _ = watches => anyhow::bail!("the watches ended"),
        () = act(api, &world, &changed) => Ok(()),
    }
}

async fn watch(api: &Api, kind: Kind, world: &RefCell<World>, changed: &Notify) {
    let mut events = pin!(api.watch(kind));
    while let Some(event) = events.next().await {
        let has_changed = match event {
            Ok(event) => world.borrow_mut().see(kind, event),
            // Only IPAMClaims depend on a CRD that others may remove, and the other claims must not wait for it.
            Err(error) if kind == Kind::IpamClaim => {
                tracing::warn!("the watch of IPAMClaims was interrupted: {error}");
                api.install_ipam_claims().await;
                let mut world = world.borrow_mut();
                !world.ipam_claims.is_listed() && world.see(kind, Event::InitDone)
            }
            Err(error) => {
                tracing::warn!("the watch of {} was interrupted: {error}", kind.resource().plural);
                false
            }
        };
        if has_changed {
            changed.notify_one();
        }
    }
}

async fn act(api: &Api, world: &RefCell<World>, changed: &Notify) {
    while !world.borrow_mut().is_listed() {
        changed.notified().await;
    }
    tracing::info!("allocating");
    let mut pacing = Pacing::default();
    loop {
        let now = Timestamp::now();
        let plan = plan::plan(&world.borrow(), now);
        let batch = pacing.admit(plan.steps, BATCH, Instant::now());
        if batch.is_empty() {
            let expiry = plan.wake.map(|wake| now.duration_until(wake).unsigned_abs());
            let pause = expiry.into_iter().chain(pacing.next_retry(Instant::now())).fold(IDLE, Duration::min);
            _ = tokio::time::timeout(pause, changed.notified()).await;
        }
        stream::iter(&batch).for_each_concurrent(CONCURRENT_WRITES, |step| send(api, step, world)).await;
    }
}

async fn send(api: &Api, step: &Step, world: &RefCell<World>) {
    match api.perform(step).await {
        Ok(Some(object)) => world.borrow_mut().wrote(step.key.kind, object),
        Ok(None) => {}
        Err(error) => tracing::warn!("cannot {step}: {error:#}"),
    }
}
