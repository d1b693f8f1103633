//! The one allocator of addresses to claims.
//!
//! Watches keep a [`World`], a pure [`plan`](plan::plan) turns it into writes, and a batch of those is sent before
//! the next plan. Any view may be stale and a second controller may be running, so each write is safe by itself:
//! it creates a name that is a lock, or compares a version, or first confirms a fact that cannot be undone.

mod api;
mod facts;
mod leader;
mod occupancy;
mod pacing;
mod plan;
#[cfg(test)]
mod simulation;
mod step;
mod table;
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
use plan::Plan;
use step::{Kind, Step};
use tokio::sync::Notify;
use world::{Change, World};

/// The most writes between two plans.
const BATCH: usize = 96;
const CONCURRENT_WRITES: usize = 16;
/// With nothing to wait for. It also bounds the harm of a jump of the clock.
const IDLE: Duration = Duration::from_secs(60);

/// The policy's API may be off, and come on later, so it is polled.
const POLICY_POLL: Duration = Duration::from_secs(5);
/// A plan that takes longer is followed by a rest, in which changes gather for the next.
const QUICK_PLAN: Duration = Duration::from_millis(5);

/// The taints have a loop of their own, so that pods that come and go cause no plan of the addresses.
#[derive(Default)]
struct Wakers {
    addresses: Notify,
    taints: Notify,
}

impl Wakers {
    fn wake(&self, change: Change) {
        if change == Change::Anything {
            self.addresses.notify_one();
        }
        if change != Change::Nothing {
            self.taints.notify_one();
        }
    }
}

/// Runs until the future is dropped, which is safe at any point. Without `may_taint` it only removes its taints.
pub async fn run(api: &Api, may_taint: bool) -> Result<()> {
    api.install_ipam_claims().await;
    tracing::info!("allocating");
    let (world, wakers) = (RefCell::new(World::default()), Wakers::default());
    let watches = join_all(Kind::ALL.map(|kind| watch(api, kind, &world, &wakers)));
    let work = async {
        tokio::join!(
            act(api, &world, &wakers.addresses, plan::plan),
            act(api, &world, &wakers.taints, plan::taints),
            follow_policy(api, &world, &wakers, may_taint)
        )
    };
    tokio::select! {
        _ = watches => anyhow::bail!("the watches ended"),
        _ = work => Ok(()),
    }
}

/// While the API server does not say whether the policy is there, its last answer stands.
async fn follow_policy(api: &Api, world: &RefCell<World>, wakers: &Wakers, may_taint: bool) {
    loop {
        match if may_taint { api.has_policy().await.map(|has_policy| !has_policy) } else { Ok(false) } {
            Ok(is_needed) if world.borrow().occupancy.needs_taints == Some(is_needed) => {}
            Ok(is_needed) => {
                tracing::info!(
                    "full nodes are {}",
                    if is_needed { "tainted, for want of the admission policy" } else { "not tainted" }
                );
                world.borrow_mut().occupancy.needs_taints = Some(is_needed);
                wakers.wake(Change::Occupancy);
            }
            Err(error) => tracing::warn!("cannot tell whether the admission policy is in force: {error:#}"),
        }
        tokio::time::sleep(POLICY_POLL).await;
    }
}

async fn watch(api: &Api, kind: Kind, world: &RefCell<World>, wakers: &Wakers) {
    let mut events = pin!(api.watch(kind));
    while let Some(event) = events.next().await {
        let change = match event {
            Ok(event) => world.borrow_mut().see(kind, event),
            // Only IPAMClaims depend on a CRD that others may remove, and the other claims must not wait for it.
            Err(error) if kind == Kind::IpamClaim => {
                tracing::warn!("the watch of IPAMClaims was interrupted: {error}");
                api.install_ipam_claims().await;
                let mut world = world.borrow_mut();
                if world.ipam_claims.is_listed() { Change::Nothing } else { world.see(kind, Event::InitDone) }
            }
            Err(error) => {
                tracing::warn!("the watch of {} was interrupted: {error}", kind.resource().plural);
                Change::Nothing
            }
        };
        wakers.wake(change);
    }
}

async fn act(api: &Api, world: &RefCell<World>, changed: &Notify, plan: fn(&World, Timestamp) -> Plan) {
    while !world.borrow_mut().is_listed() {
        changed.notified().await;
    }

    let mut pacing = Pacing::default();
    loop {
        let (now, start) = (Timestamp::now(), Instant::now());
        let plan = plan(&world.borrow(), now);
        let cost = start.elapsed();
        let batch = pacing.admit(plan.steps, BATCH, Instant::now());
        if batch.is_empty() {
            let expiry = plan.wake.map(|wake| now.duration_until(wake).unsigned_abs());
            let pause = expiry.into_iter().chain(pacing.next_retry(Instant::now())).fold(IDLE, Duration::min);
            let rest = async {
                if cost > QUICK_PLAN {
                    tokio::time::sleep(cost * 2).await;
                }
            };
            _ = tokio::join!(tokio::time::timeout(pause, changed.notified()), rest);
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
