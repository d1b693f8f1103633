//! Leader election on a Lease. It only spares work: two controllers at once are safe.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_api::{lenient, names::CONTROLLER};
use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::api::PostParams;
use tokio::time::{sleep, timeout};

use crate::write::{Api, unless_beaten};

pub struct Election {
    leases: lenient::Api<Lease>,
    identity: String,
    duration: Duration,
    /// The Lease's version, and when it was first seen. Clocks differ, so the times inside it are not trusted.
    seen: (Option<String>, Instant),
}

impl Election {
    pub fn new(api: &Api, namespace: &str, identity: String, duration: Duration) -> Self {
        let leases = kube::Api::namespaced(api.0.clone(), namespace);
        Self { leases, identity, duration, seen: (None, Instant::now()) }
    }

    /// Returns once this process leads.
    pub async fn win(&mut self) {
        while self.bid().await != Some(true) {
            sleep(self.duration / 8).await;
        }
        tracing::info!(identity = self.identity, "leading");
    }

    /// Returns once this process can no longer be sure that it leads.
    pub async fn keep(&mut self) {
        let mut renewed = Instant::now();
        while renewed.elapsed() < self.duration {
            sleep(self.duration / 4).await;
            match self.bid().await {
                Some(true) => renewed = Instant::now(),
                Some(false) => break,
                None => {}
            }
        }
        tracing::warn!("no longer leading");
    }

    /// Lets a stand-by take over at once.
    pub async fn resign(&self) {
        let work = async {
            let mut lease = self.leases.get(CONTROLLER).await.ok()?;
            lease.spec.as_mut()?.holder_identity.take_if(|holder| *holder == self.identity)?;
            self.leases.replace(CONTROLLER, &PostParams::default(), &lease).await.ok()
        };
        _ = timeout(Duration::from_secs(2), work).await;
    }

    /// Whether this process leads, if that could be found out.
    async fn bid(&mut self) -> Option<bool> {
        let answer = timeout(self.duration, self.take_or_renew()).await.context("the API server did not answer");
        answer.flatten().inspect_err(|error| tracing::warn!("cannot use the Lease {CONTROLLER}: {error:#}")).ok()
    }

    async fn take_or_renew(&mut self) -> Result<bool> {
        let mut lease = self.leases.get_opt(CONTROLLER).await?.unwrap_or_default();
        if self.seen.0 != lease.metadata.resource_version {
            self.seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let (spec, now) = (lease.spec.get_or_insert_default(), Some(MicroTime(Timestamp::now())));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let lasts = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
            if spec.holder_identity.as_ref().is_some_and(|it| !it.is_empty()) && self.seen.1.elapsed() < lasts {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(self.duration.as_secs().try_into()?);
        let written = match lease.metadata.name.replace(CONTROLLER.into()) {
            Some(_) => self.leases.replace(CONTROLLER, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        };
        Ok(unless_beaten(written)?.is_some())
    }
}
