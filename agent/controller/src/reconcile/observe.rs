//! The loops that find out what no watch of the cache tells.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_api::{
    names::{AGENT, APP},
    objects::Pod,
    watch::Watch,
};
use kube::core::Expression;
use tokio::time::sleep;

use super::Reconciler;
use crate::{
    agents::{AgentPod, Agents},
    cache::Affected,
    plan,
    trend::{self, Trend},
};

/// The admission policy's API may be off, and come on later, so it is polled.
const POLICY_POLL: Duration = Duration::from_secs(5);
const AGENT_POLL: Duration = Duration::from_secs(1);
const API_SERVER_POLL: Duration = Duration::from_secs(60);

impl Reconciler<'_> {
    /// While the API server does not say whether the policy is there, its last answer stands.
    pub(super) async fn follow_policy(&self, may_taint: bool) {
        loop {
            match if may_taint { self.api.has_policy().await.map(|has_policy| !has_policy) } else { Ok(false) } {
                Ok(is_needed) if self.cache.borrow_mut().set_needs_taints(is_needed) => {
                    let how =
                        if is_needed { "tainted, because the admission policy is not in force" } else { "not tainted" };
                    tracing::info!("full nodes are {how}");
                    self.wake(Affected::BOTH);
                }
                Ok(_) => {}
                Err(error) => tracing::warn!("cannot tell whether the admission policy is in force: {error:#}"),
            }
            sleep(POLICY_POLL).await;
        }
    }

    /// Only the pods of the controller's own namespace count, since a tenant can give its pods any label.
    pub(super) async fn follow_agents(&self, may_taint: bool) {
        if !may_taint {
            self.wake(self.cache.borrow_mut().set_down_agents(BTreeMap::new()));
            return std::future::pending().await;
        }
        let agents = RefCell::new(Agents::default());
        let watch = Watch::namespaced(self.api.0.clone(), self.api.default_namespace());
        let watch = watch.labels(&Expression::Equal(APP.into(), AGENT.into()).into());
        let judge = async {
            loop {
                sleep(AGENT_POLL).await;
                let mut cache = self.cache.borrow_mut();
                let nodes = cache.is_current().then(|| cache.objects().nodes.by_name());
                if let Some(down) = nodes.and_then(|nodes| agents.borrow_mut().down(nodes, Instant::now())) {
                    self.wake(cache.set_down_agents(down));
                }
            }
        };
        tokio::join!(watch.run(|pod: Pod| AgentPod::read(&pod), |event| agents.borrow_mut().see(event)), judge);
    }

    pub(super) async fn follow_api_servers(&self) {
        loop {
            sleep(API_SERVER_POLL).await;
            if let Some(addresses) = self.api.server_addresses().await {
                self.wake(self.cache.borrow_mut().set_api_servers(addresses));
            }
        }
    }

    pub(super) async fn follow_trend(&self) {
        let mut trend = Trend::default();
        loop {
            sleep(trend::INTERVAL).await;
            let mut cache = self.cache.borrow_mut();
            if cache.is_current() {
                let pools = plan::pool_states(cache.prepare().0);
                let samples = pools.iter().map(|it| (it.name(), it.usage.used() as f64, it.capacity() as f64));
                let running_out = trend.running_out(samples);
                self.wake(cache.set_running_out(running_out));
            }
        }
    }
}
