//! What the controller shows on `/metrics`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::AtomicU64,
    time::Instant,
};

use berth_api::{crd::IPClaim, objects::MetadataExt, watch::Name};
use berth_proto::condition::{Condition, PROGRAMMED};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    cache::{Contents, Objects},
    plan::{self, PoolState},
};

type Labels = Vec<(&'static str, String)>;

/// What is counted as it happens.
pub struct Meters {
    bind_seconds: Histogram,
    pub write_errors: Counter,
    pub failovers: Counter,
    /// When each unbound claim was first seen.
    unbound: BTreeMap<Name, Instant>,
}

impl Default for Meters {
    fn default() -> Self {
        let bind_seconds = Histogram::new(exponential_buckets(0.01, 2.0, 14));
        Self { bind_seconds, write_errors: Counter::default(), failovers: Counter::default(), unbound: BTreeMap::new() }
    }
}

impl Meters {
    pub fn see_unbound(&mut self, unbound: &BTreeSet<Name>, objects: &Objects, now: Instant) {
        for (name, since) in self.unbound.extract_if(.., |name, _| !unbound.contains(name)) {
            if objects.claims.at(&name).and_then(IPClaim::address).is_some() {
                self.bind_seconds.observe((now - since).as_secs_f64());
            }
        }
        for name in unbound {
            if !self.unbound.contains_key(name) {
                self.unbound.insert(name.clone(), now);
            }
        }
    }

    /// `contents` is None unless the controller leads and its cache is current.
    pub fn registry(&self, is_leading: bool, contents: Option<Contents>) -> Registry {
        let mut registry = Registry::with_prefix("berth");
        let version = vec![("version", env!("CARGO_PKG_VERSION").to_owned())];
        gauges(&mut registry, "controller_build_info", "The controller's version", [(version, 1.0)]);
        gauge(&mut registry, "controller_leader", "Whether this replica leads", is_leading.into());
        gauge(
            &mut registry,
            "controller_synced",
            "Whether this replica leads and its watches are current",
            contents.is_some().into(),
        );
        registry.register("controller_write_errors", "Writes to the API server that failed", self.write_errors.clone());
        registry.register(
            "claim_bind_duration_seconds",
            "Time from when the controller sees a claim until it binds it",
            self.bind_seconds.clone(),
        );
        registry.register(
            "egress_failovers",
            "Egress addresses taken from a gateway that failed",
            self.failovers.clone(),
        );
        if let Some(contents) = contents {
            egress_policies(&mut registry, contents.objects);
            supply(&mut registry, contents);
            claims(&mut registry, contents);
        }
        registry
    }
}

fn gauge(registry: &mut Registry, name: &str, help: &str, value: usize) {
    registry.register(name, help, ConstGauge::new(value));
}

fn gauges(registry: &mut Registry, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
    registry.register(name, help, family);
}

/// The labels of a pool or a class. Its unit is `address`, or a prefix length such as `/26`.
fn labels(kind: &'static str, name: &str, family: berth_proto::net::Family, length: u8) -> Labels {
    let unit = if length == family.pick(32, 128) { "address".into() } else { format!("/{length}") };
    vec![(kind, name.into()), ("family", family.pick("IPv4", "IPv6").into()), ("unit", unit)]
}

fn supply(registry: &mut Registry, contents: Contents) {
    let pools = plan::pool_states(contents);
    let mut by_pool = |name, help, value: fn(&PoolState) -> f64| {
        let series = pools.iter().filter_map(|pool| {
            let (family, length) = (pool.object.spec.cidr.family(), pool.usage.layout.as_ref()?.length());
            Some((labels("pool", pool.name(), family, length), value(pool)))
        });
        gauges(registry, name, help, series);
    };
    by_pool("pool_used", "Addresses or prefixes allocated in the pool's fullest scope", |pool| {
        pool.usage.used() as f64
    });
    by_pool("pool_capacity", "Addresses or prefixes that the pool can allocate in one scope", |pool| {
        pool.capacity() as f64
    });
    by_pool("pool_ready", "Whether the pool is Ready to make new allocations", |pool| {
        u8::from(pool.state.holds).into()
    });
    for (name, help, which) in [
        ("class_used", "Addresses or prefixes allocated in the class's fullest scope", 0),
        ("class_capacity", "Addresses or prefixes that the class's pools can allocate in its fullest scope", 1),
    ] {
        let series = contents.objects.classes.by_name().filter_map(|(name, class)| {
            let (shape, status) = (contents.index.shapes.get(name)?.as_ref().ok()?, class.status.as_ref()?);
            Some((
                labels("class", name, shape.family, shape.length),
                [&status.used, &status.capacity][which].parse().ok()?,
            ))
        });
        gauges(registry, name, help, series);
    }
}

fn egress_policies(registry: &mut Registry, objects: &Objects) {
    let series = objects.egress_policies.by_name().map(|(name, policy)| {
        let programmed = policy.status.as_ref().and_then(|status| status.conditions.get(PROGRAMMED));
        (vec![("policy", name.to_owned())], u8::from(programmed.is_some_and(Condition::holds)).into())
    });
    gauges(registry, "egress_policy_programmed", "Whether the EgressPolicy is Programmed", series);
}

fn claims(registry: &mut Registry, Contents { objects, observed, .. }: Contents) {
    let mut counts = BTreeMap::from(["pending", "bound", "held", "deleting"].map(|state| (state, 0.0)));
    for claim in objects.claims.all() {
        let state = match (claim.address(), claim.holder()) {
            _ if claim.metadata.is_deleting() => "deleting",
            (None, _) => "pending",
            (Some(_), None) => "bound",
            (Some(_), Some(_)) => "held",
        };
        *counts.entry(state).or_default() += 1.0;
    }
    let series = counts.into_iter().map(|(state, count)| (vec![("state", state.to_owned())], count));
    gauges(registry, "claims", "IPClaims", series);
    let retained = objects.allocations.all().filter(|it| it.spec.retained.is_some()).count();
    let down = observed.down_agents.as_ref().map_or(0, BTreeMap::len);
    gauge(
        registry,
        "allocations_retained",
        "Addresses and prefixes that are retained after their claim was deleted",
        retained,
    );
    gauge(registry, "agents_down", "Nodes whose agent is down", down);
}
