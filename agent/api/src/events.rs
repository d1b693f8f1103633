//! Warning Events. They are core v1 Events, the only kind that berth's roles allow.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use berth_proto::{attachment::PodRef, clip, reason::Reason};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Client,
    api::{ObjectMeta, PostParams},
};

use crate::{
    lenient::{Api, Lenient},
    names::{AGENT, CONTROLLER},
};

/// A [`Queue`] lets the same warning pass once in this time, and at most `MAX_RECENT` different ones.
const REPEAT_WINDOW: Duration = Duration::from_secs(300);
const MAX_RECENT: usize = 256;
const MAX_MESSAGE: usize = 2048;

#[derive(Clone, Debug, PartialEq)]
pub struct Warning {
    /// For any object, this is `object.object_ref(&())`.
    pub about: ObjectReference,
    pub reason: Reason,
    pub message: String,
}

impl Warning {
    pub fn about_pod(pod: &PodRef, reason: Reason, message: String) -> Self {
        let about = ObjectReference { namespace: Some(pod.namespace.clone()), ..core("Pod", &pod.name, &pod.uid) };
        Self { about, reason, message }
    }

    pub fn about_node(name: &str, reason: Reason, message: String) -> Self {
        // kubectl finds a Node's Events by its name in the place of the UID, as the kubelet writes them.
        Self { about: core("Node", name, name), reason, message }
    }
}

fn core(kind: &str, name: &str, uid: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    }
}

#[derive(Clone)]
pub struct EventWriter {
    client: Client,
    source: EventSource,
}

impl EventWriter {
    /// The admission policy lets an agent write Events only under this source.
    pub fn for_agent(client: Client, node_name: &str) -> Self {
        Self { client, source: EventSource { component: Some(AGENT.into()), host: Some(node_name.into()) } }
    }

    /// Also for commands that do the controller's work by hand.
    pub fn for_controller(client: Client) -> Self {
        Self { client, source: EventSource { component: Some(CONTROLLER.into()), host: None } }
    }

    pub async fn write(&self, Warning { about, reason, message }: &Warning) -> kube::Result<()> {
        let now = Timestamp::now();
        let stem = clip(about.name.as_deref().unwrap_or_default(), 200).trim_end_matches(['.', '-']);
        let namespace = about.namespace.as_deref().filter(|it| !it.is_empty()).unwrap_or("default");
        let event = Event {
            metadata: ObjectMeta { name: Some(format!("{stem}.{:x}", now.as_nanosecond())), ..ObjectMeta::default() },
            involved_object: about.clone(),
            type_: Some("Warning".into()),
            reason: Some(reason.to_string()),
            message: Some(clip(message, MAX_MESSAGE).into()),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            source: Some(self.source.clone()),
            ..Event::default()
        };
        Api::namespaced(self.client.clone(), namespace).create(&PostParams::default(), &Lenient(event)).await.map(drop)
    }
}

/// Warnings that wait to be written. It drops repeats, so that a lasting failure does not flood the API.
#[derive(Default)]
pub struct Queue {
    recent: VecDeque<(Instant, Warning)>,
    unsent: VecDeque<Warning>,
}

impl Queue {
    pub fn push(&mut self, warning: Warning, now: Instant) {
        self.recent.retain(|(when, _)| now.saturating_duration_since(*when) < REPEAT_WINDOW);
        let is_repeat = self.recent.iter().any(|(_, recent)| *recent == warning);
        if !is_repeat && self.recent.len().max(self.unsent.len()) < MAX_RECENT {
            self.recent.push_back((now, warning.clone()));
            self.unsent.push_back(warning);
        }
    }

    pub fn pop(&mut self) -> Option<Warning> {
        self.unsent.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_waits_for_its_window_and_a_flood_is_cut_off() {
        let (mut queue, start) = (Queue::default(), Instant::now());
        let mut passes = |message: usize, second| {
            let warning = Warning::about_node("n", Reason::AddFailed, message.to_string());
            queue.push(warning, start + Duration::from_secs(second));
            queue.pop().is_some()
        };
        assert_eq!([passes(0, 0), passes(0, 299), passes(0, 300)], [true, false, true]);
        assert_eq!((1..1000).filter(|message| passes(*message, 300)).count(), MAX_RECENT - 1);
    }
}
