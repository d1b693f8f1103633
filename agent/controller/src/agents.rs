//! Tells from the agents' own pods which of them are down. Pure.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_api::{
    names::AGENT_DOWN_TAINT,
    objects::{MetadataExt, NodeTaint, Pod},
    watch::{Event, Name},
};

use crate::cache::facts::CachedNode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trouble {
    Failing,
    Unready,
    Missing,
    /// Its image may be on its way.
    Creating,
}

impl Trouble {
    /// How long it may last, which is longer than in a restart or a rolling update, and what to say of the agent then.
    fn limit(self) -> (Duration, &'static str) {
        let (seconds, text) = match self {
            Self::Failing => (10, "crashes or cannot start"),
            Self::Unready => (30, "does not answer"),
            Self::Missing => (45, "has no pod here"),
            Self::Creating => (120, "has not started"),
        };
        (Duration::from_secs(seconds), text)
    }
}

#[derive(Debug)]
pub struct AgentPod {
    node: String,
    trouble: Option<Trouble>,
    /// Whether it has passed its startup probe, and so says by itself what is wrong.
    has_started: bool,
    tolerates_taint: bool,
}

impl AgentPod {
    /// None for a pod that is not a DaemonSet's, is not bound or is on its way out.
    pub fn read(pod: &Pod) -> Option<Self> {
        pod.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "DaemonSet")?;
        let node = pod.node_name().filter(|_| !pod.metadata.is_deleting())?.into();
        let container = pod.first_container();
        let trouble = match container {
            Some(it) if it.ready => None,
            Some(it) if it.is_failing() => Some(Trouble::Failing),
            Some(it) if it.is_running() => Some(Trouble::Unready),
            _ => Some(Trouble::Creating),
        };
        let taint = NodeTaint { key: AGENT_DOWN_TAINT.into(), effect: "NoSchedule".into(), ..NodeTaint::default() };
        let tolerates_taint = taint.repelling().is_some_and(|taint| pod.demands().tolerates(&taint));
        Some(Self { node, trouble, has_started: container.is_some_and(|it| it.started), tolerates_taint })
    }
}

#[derive(Default)]
pub struct Agents {
    /// False until the pods are listed, and while their watch is interrupted.
    is_current: bool,
    pods: BTreeMap<Name, AgentPod>,
    /// By node: its agent's trouble, since when it has had that one, and whether it counts as down.
    troubles: BTreeMap<String, (Trouble, Instant, bool)>,
}

impl Agents {
    pub fn see(&mut self, event: Event<AgentPod>) {
        match event {
            Event::Listed(listing) => {
                listing.replace(&mut self.pods);
                self.is_current = true;
            }
            Event::Changed { name, object: Some(pod), .. } => _ = self.pods.insert(name, pod),
            Event::Changed { name, object: None, .. } => _ = self.pods.remove(&name),
            Event::Notices(notices) => self.is_current = notices.interruption.is_none(),
            Event::Unreadable(_) | Event::Failed { .. } => {}
        }
    }

    /// What is wrong with each agent that is down, by node. None while there is no telling.
    pub fn down<'a>(
        &mut self,
        nodes: impl Iterator<Item = (&'a str, &'a CachedNode)>,
        now: Instant,
    ) -> Option<BTreeMap<String, &'static str>> {
        let earlier = std::mem::take(&mut self.troubles);
        if !self.is_current {
            return None;
        }
        // Without pods the agents run in some other way. Without the toleration none could come back.
        if self.pods.is_empty() || !self.pods.values().all(|pod| pod.tolerates_taint) {
            return Some(BTreeMap::new());
        }
        let pods: BTreeMap<&str, &AgentPod> = self.pods.values().map(|pod| (pod.node.as_str(), pod)).collect();
        // Kubernetes keeps pods off a node that is not Ready.
        for (name, node) in nodes.filter(|(_, node)| node.is_ready) {
            let trouble = match (pods.get(name), node.agent_was_well) {
                (None, reported) => reported.map(|_| Trouble::Missing),
                // One that lacks a block, say, is not ready, but serves pods with claims.
                (Some(pod), Some(false)) if pod.has_started => None,
                (Some(pod), _) => pod.trouble,
            };
            let Some(trouble) = trouble else { continue };
            let old = earlier.get(name);
            let since = old.filter(|(old, ..)| *old == trouble).map_or(now, |(_, since, _)| *since);
            let was_down = old.map_or(node.capacity.taint(AGENT_DOWN_TAINT).is_some(), |(.., is_down)| *is_down);
            self.troubles.insert(name.into(), (trouble, since, was_down || now >= since + trouble.limit().0));
        }
        let down = self.troubles.iter().filter(|(_, (.., is_down))| *is_down);
        Some(down.map(|(name, (trouble, ..))| (name.clone(), trouble.limit().1)).collect())
    }
}

#[cfg(test)]
mod tests {
    use berth_api::{objects::Node, watch::Listing};
    use serde_json::{Value, json};

    use super::*;

    fn pod(node: &str, container: &Value) -> Option<AgentPod> {
        container.as_object()?;
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "berth", "uid": "u"});
        let pod = json!({
            "metadata": {"ownerReferences": [owner]},
            "spec": {"nodeName": node, "tolerations": [{"operator": "Exists"}]},
            "status": {"containerStatuses": [container]},
        });
        AgentPod::read(&serde_json::from_value(pod).unwrap())
    }

    /// The seconds for which the node counts as down, when its agent's container goes through these states.
    fn seconds_down(allocated: &str, phases: &[(u64, Value)]) -> usize {
        let conditions = json!([
            {"type": "berth.dev/Allocated", "status": allocated}, {"type": "berth.dev/Programmed", "status": "True"},
        ]);
        let node = json!({"metadata": {}, "status": {"conditions": conditions}});
        let node = CachedNode::from(serde_json::from_value::<Node>(node).unwrap());
        let (mut agents, mut now, mut count) = (Agents::default(), Instant::now(), 0);
        let objects = [(Name::new("", "other"), pod("other", &json!({"ready": true})).unwrap())].into();
        agents.see(Event::Listed(Listing { objects, ..Listing::default() }));
        for (seconds, container) in phases {
            agents.see(Event::Changed { name: Name::default(), version: 0, object: pod("node", container) });
            for _ in 0..*seconds {
                count += agents.down([("node", &node)].into_iter(), now).unwrap().len();
                now += Duration::from_secs(1);
            }
        }
        count
    }

    #[test]
    fn a_slow_rolling_update_is_no_outage_but_a_crash_loop_is_until_the_agent_is_ready() {
        let waiting = |reason| json!({"state": {"waiting": {"reason": reason}}});
        let running =
            |started, restarts| json!({"state": {"running": {}}, "started": started, "restartCount": restarts});
        let ready = (5, json!({"ready": true}));
        let update = [(35, Value::Null), (100, waiting("ContainerCreating")), (20, running(false, 0)), ready.clone()];
        assert_eq!(seconds_down("True", &update), 0);
        let crashes = [(4, running(false, 1)), (20, waiting("CrashLoopBackOff")), (3, running(true, 2)), ready];
        assert_eq!(seconds_down("True", &crashes), 17);
        assert_eq!(seconds_down("True", &[(60, waiting("ImagePullBackOff"))]), 50);
        assert_eq!(seconds_down("True", &[(60, Value::Null)]), 15);
        assert_eq!(seconds_down("True", &[(60, running(true, 0))]), 30);
        assert_eq!(seconds_down("False", &[(60, running(true, 3))]), 0);
    }
}
