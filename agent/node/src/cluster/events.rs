//! Turns failures into Events, without flooding the API when one repeats.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use berth_proto::{attachment::PodRef, clip, reason::Reason};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::ObjectMeta;

/// An Event is sent once in this time, and at most `MOST` different ones are.
const WINDOW: Duration = Duration::from_secs(300);
const MOST: usize = 256;

#[derive(Clone, PartialEq)]
pub struct Subject {
    /// None for the Node.
    pub pod: Option<PodRef>,
    pub reason: Reason,
    pub message: String,
}

#[derive(Default)]
pub struct Events {
    recent: VecDeque<(Instant, Subject)>,
    unsent: VecDeque<Subject>,
}

impl Events {
    pub fn push(&mut self, subject: Subject) {
        self.recent.retain(|(when, _)| when.elapsed() < WINDOW);
        let is_repeat = self.recent.iter().any(|(_, recent)| *recent == subject);
        if !is_repeat && self.recent.len().max(self.unsent.len()) < MOST {
            self.recent.push_back((Instant::now(), subject.clone()));
            self.unsent.push_back(subject);
        }
    }

    /// `uid_of` gives the UID by which the API knows a pod.
    pub fn next(&mut self, node: &str, uid_of: impl Fn(&PodRef) -> Option<String>) -> Option<Event> {
        let Subject { pod, reason, message } = self.unsent.pop_front()?;
        // kubectl finds a Node's Events by its name in the place of the UID, as the kubelet writes them.
        let (kind, name, uid) = match &pod {
            Some(pod) => ("Pod", pod.name.clone(), uid_of(pod).unwrap_or_else(|| pod.uid.clone())),
            None => ("Node", node.to_owned(), node.to_owned()),
        };
        let namespace = pod.map(|pod| pod.namespace);
        let now = jiff::Timestamp::now();
        Some(Event {
            metadata: ObjectMeta {
                name: Some(format!("{}.{:x}", clip(&name, 200).trim_end_matches(['.', '-']), now.as_nanosecond())),
                namespace: namespace.clone().or_else(|| Some("default".into())),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some(kind.into()),
                name: Some(name),
                namespace,
                uid: Some(uid),
                ..ObjectReference::default()
            },
            type_: Some("Warning".into()),
            reason: Some(reason.to_string()),
            message: Some(message),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            source: Some(EventSource { component: Some("berth".into()), host: Some(node.into()) }),
            ..Event::default()
        })
    }
}
