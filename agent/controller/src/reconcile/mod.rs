//! The running controller: watches fill the cache, and two loops plan from it and send the writes.

mod egress;
mod observe;

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use berth_api::{
    events::{Queue, Warning},
    names::MIRROR_LABEL,
    watch::{Event, Listing, Unreadable, Watch},
};
use berth_proto::reason::Reason;
use futures::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, select_all},
    stream,
};
use jiff::Timestamp;
use kube::core::Expression;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    cache::{Affected, Cache, Cached, ForKind, Versioned},
    controller::Controller,
    kind::{Key, Kind},
    metrics::Meters,
    plan::{self, Planner},
    write::{Api, Pacing, PlannedWrite},
};

/// The most writes between two plans.
const BATCH: usize = 96;
const CONCURRENT_WRITES: usize = 16;
/// The longest wait for a change. It bounds the harm of a jump of the clock.
const IDLE: Duration = Duration::from_secs(60);
/// Between whole plans, which would repair whatever a fault in the index or the work queue had left undone.
const RESYNC: Duration = Duration::from_secs(600);
/// A plan that takes longer is followed by a rest, in which changes gather for the next.
const QUICK_PLAN: Duration = Duration::from_millis(5);

struct Reconciler<'a> {
    api: &'a Api,
    cache: &'a RefCell<Cache>,
    meters: &'a RefCell<Meters>,
    /// The taints have a loop of their own, so that pods that come and go cause no plan of the addresses.
    addresses_changed: Notify,
    taints_changed: Notify,
    egress_changed: Notify,
    ipam_watch_failed: Notify,
    warnings: RefCell<Queue>,
    warning_queued: Notify,
}

/// Runs until the future is dropped, which is safe at any point.
pub async fn run(api: &Api, Controller { options, cache, meters, .. }: &Controller) -> Result<()> {
    api.install_ipam_claims().await;
    tracing::info!("allocating");
    // Before the first plan, which could give one of them out.
    let api_servers = api.server_addresses().await;
    cache.borrow_mut().set_api_servers(api_servers.unwrap_or_default());
    let controller = Reconciler {
        api,
        cache,
        meters,
        addresses_changed: Notify::new(),
        taints_changed: Notify::new(),
        egress_changed: Notify::new(),
        ipam_watch_failed: Notify::new(),
        warnings: RefCell::default(),
        warning_queued: Notify::new(),
    };
    let watches = Kind::ALL.map(|kind| kind.dispatch(StartWatch(&controller)));
    let loops = [
        controller.reconcile(&controller.addresses_changed, plan::addresses).boxed_local(),
        controller.reconcile(&controller.taints_changed, plan::taints).boxed_local(),
        controller.follow_policy(options.taints_full_nodes).boxed_local(),
        controller.follow_agents(options.taints_down_agents).boxed_local(),
        controller.keep_gateways().boxed_local(),
        controller.follow_api_servers().boxed_local(),
        controller.follow_trend().boxed_local(),
        controller.keep_ipam_claims_installed().boxed_local(),
        controller.raise_warnings().boxed_local(),
        controller.resync().boxed_local(),
    ];
    select_all(watches.into_iter().chain(loops)).await;
    bail!("one of the controller's loops ended")
}

struct StartWatch<'a>(&'a Reconciler<'a>);

impl<'a> ForKind for StartWatch<'a> {
    type Output = LocalBoxFuture<'a, ()>;

    fn call<T: Cached + 'static>(self) -> Self::Output {
        let mut watch = Watch::<T::Source>::all(self.0.api.0.clone());
        if T::KIND == Kind::Mirror {
            let [key, value] = MIRROR_LABEL.map(String::from);
            watch = watch.labels(&Expression::Equal(key, value).into());
        }
        watch.run(T::keep, move |event| self.0.on_event(event)).boxed_local()
    }
}

impl Reconciler<'_> {
    fn wake(&self, affected: Affected) {
        if affected.addresses {
            self.addresses_changed.notify_one();
            self.egress_changed.notify_one();
        }
        if affected.taints {
            self.taints_changed.notify_one();
        }
    }

    fn on_event<T: Cached>(&self, mut event: Event<Versioned<T>>) {
        let mut cache = self.cache.borrow_mut();
        match &event {
            Event::Unreadable(object) => self.report_unreadable(T::KIND, object),
            Event::Notices(notices) => notices.interruption.iter().for_each(|notice| tracing::warn!("{notice}")),
            // Only IPAMClaims depend on a CRD that others may remove, and the other claims must not wait for it.
            Event::Failed { .. } if T::KIND == Kind::IpamClaim => {
                self.ipam_watch_failed.notify_one();
                if !cache.has_listed(T::KIND) {
                    event = Event::Listed(Listing::default());
                }
            }
            // The first release's manifests have neither this kind nor the right to it.
            Event::Failed { .. } if T::KIND == Kind::EgressPolicy && !cache.has_listed(T::KIND) => {
                event = Event::Listed(Listing::default());
            }
            Event::Failed { is_installed: false } if T::KIND == Kind::EgressPolicy => {}
            Event::Failed { is_installed: false } => {
                tracing::warn!("the API server does not serve {}; apply deploy/berth.yaml", T::KIND.resource().plural);
            }
            Event::Failed { .. } | Event::Listed(_) | Event::Changed { .. } => {}
        }
        self.wake(cache.apply(event));
    }

    fn report_unreadable(&self, kind: Kind, object: &Unreadable) {
        tracing::warn!("{object}");
        let about = Key { kind, name: object.name.clone() }.reference(&object.uid);
        let warning = Warning { about, reason: Reason::Unreadable, message: object.to_string() };
        self.warnings.borrow_mut().push(warning, Instant::now());
        self.warning_queued.notify_one();
    }

    async fn raise_warnings(&self) {
        loop {
            let next = self.warnings.borrow_mut().pop();
            match next {
                Some(warning) => self.api.raise(&warning).await,
                None => self.warning_queued.notified().await,
            }
        }
    }

    async fn keep_ipam_claims_installed(&self) {
        loop {
            self.ipam_watch_failed.notified().await;
            self.api.install_ipam_claims().await;
        }
    }

    async fn resync(&self) {
        loop {
            sleep(RESYNC).await;
            self.wake(self.cache.borrow_mut().invalidate());
        }
    }

    async fn reconcile(&self, changed: &Notify, planner: Planner) {
        let mut pacing = Pacing::default();
        loop {
            while !self.cache.borrow().is_current() {
                changed.notified().await;
            }
            let (now, start) = (Timestamp::now(), Instant::now());
            let plan = {
                let mut cache = self.cache.borrow_mut();
                let (contents, queue) = cache.prepare();
                self.meters.borrow_mut().see_unbound(&contents.index.unbound_claims, contents.objects, start);
                planner(contents, queue, now)
            };
            let cost = start.elapsed();
            let batch = pacing.admit(plan.writes, BATCH, Instant::now());
            if batch.is_empty() {
                let expiry = plan.wake.map(|wake| now.duration_until(wake).unsigned_abs());
                let pause = expiry.into_iter().chain(pacing.next_retry(Instant::now())).fold(IDLE, Duration::min);
                let rest = async {
                    if cost > QUICK_PLAN {
                        sleep(cost * 2).await;
                    }
                };
                _ = tokio::join!(timeout(pause, changed.notified()), rest);
            }
            stream::iter(&batch).for_each_concurrent(CONCURRENT_WRITES, |write| self.send(write).map(drop)).await;
        }
    }

    /// Returns whether the API server answered with the object as written.
    async fn send(&self, write: &PlannedWrite) -> bool {
        match self.api.send(write).await {
            Ok(Some(answer)) => {
                self.wake(self.cache.borrow_mut().apply_answer(write.key.kind, &answer));
                return true;
            }
            Ok(None) => {}
            Err(error) => {
                self.meters.borrow().write_errors.inc();
                tracing::warn!("cannot {write}: {error:#}");
            }
        }
        false
    }
}
