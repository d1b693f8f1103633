//! The controller as its process sees it: it runs while it leads, and answers probes and scrapes all the time.

use std::{
    cell::{Cell, RefCell},
    fmt,
};

use anyhow::Result;
use prometheus_client::encoding::prometheus_text;

use crate::{cache::Cache, metrics::Meters, reconcile, write::Api};

#[derive(Clone, Copy)]
pub struct Options {
    /// Without these, it only removes those taints.
    pub taints_full_nodes: bool,
    pub taints_down_agents: bool,
}

pub struct Controller {
    pub(crate) options: Options,
    /// It outlasts a term as the leader, since a restore of etcd is likely to end one.
    pub(crate) cache: RefCell<Cache>,
    pub(crate) meters: RefCell<Meters>,
    is_leading: Cell<bool>,
}

/// Ends when it is dropped.
struct Term<'a>(&'a Controller);

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.is_leading.set(false);
        self.0.cache.borrow_mut().suspend();
    }
}

impl Controller {
    pub const METRICS_TYPE: &str = prometheus_text::CONTENT_TYPE;

    pub fn new(options: Options) -> Self {
        let (cache, meters, is_leading) = Default::default();
        Self { options, cache, meters, is_leading }
    }

    /// Runs until the future is dropped, which is safe at any point.
    pub async fn lead(&self, api: &Api) -> Result<()> {
        self.is_leading.set(true);
        let _term = Term(self);
        reconcile::run(api, self).await
    }

    /// A stand-by is always ready, so that a rolling update can go on.
    pub fn is_ready(&self) -> bool {
        !self.is_leading.get() || self.cache.borrow().is_current()
    }

    pub fn metrics(&self) -> Result<String, fmt::Error> {
        let (mut cache, mut text) = (self.cache.borrow_mut(), String::new());
        let contents = cache.is_current().then(|| cache.prepare().0);
        prometheus_text::encode(&mut text, &self.meters.borrow().registry(self.is_leading.get(), contents))?;
        Ok(text)
    }
}

/// [`Controller::lead`] for one term. Without `may_taint` it only removes its taints.
pub async fn run(api: &Api, may_taint: bool) -> Result<()> {
    Controller::new(Options { taints_full_nodes: may_taint, taints_down_agents: may_taint }).lead(api).await
}
