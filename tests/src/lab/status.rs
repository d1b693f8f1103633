//! Reading the agent's `/status`.

use std::fmt;
use std::ops::Deref;

use serde_json::Value;

use super::Pod;

/// The JSON of `/status`.
#[derive(Clone, Debug)]
pub struct Status(pub Value);

impl Status {
    /// The status and reason of one of the node's conditions, such as `("True", "InSync")`.
    pub fn condition(&self, kind: &str) -> (&str, &str) {
        condition(&self.0, kind)
    }

    /// The message of one of the node's conditions.
    pub fn message(&self, kind: &str) -> &str {
        find(&self.0["conditions"], |entry| entry["type"] == kind)["message"].as_str().unwrap_or_default()
    }

    pub fn attachments(&self) -> &[Value] {
        self.0["attachments"].as_array().map_or(&[], Vec::as_slice)
    }

    /// The pod's attachment, or null.
    pub fn attachment(&self, pod: &Pod) -> &Value {
        find(&self.0["attachments"], |entry| entry["containerID"] == *pod.id && entry["ifname"] == *pod.ifname)
    }
}

/// A pod's packets by the path that they took: those that it sent, then those that it received.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub fast: [u64; 2],
    pub stack: [u64; 2],
}

impl Traffic {
    /// The growth of the pod's counters. A pod that is not hooked has none.
    pub(super) fn between(before: &Status, after: &Status, pod: &Pod) -> Self {
        let [fast, stack] = ["fastPackets", "stackPackets"].map(|path| {
            let read = |status: &Status, way| status.attachment(pod)["traffic"][way][path].as_u64().unwrap_or(0);
            ["sent", "received"].map(|way| read(after, way).saturating_sub(read(before, way)))
        });
        Self { fast, stack }
    }

    pub fn fast(&self) -> u64 {
        self.fast.iter().sum()
    }

    pub fn all(&self) -> u64 {
        self.fast() + self.stack.iter().sum::<u64>()
    }
}

/// The status and reason of a condition of `owner`, or two empty strings if it has none of that kind.
pub fn condition<'a>(owner: &'a Value, kind: &str) -> (&'a str, &'a str) {
    let entry = find(&owner["conditions"], |entry| entry["type"] == kind);
    (entry["status"].as_str().unwrap_or_default(), entry["reason"].as_str().unwrap_or_default())
}

fn find(list: &Value, wanted: impl Fn(&Value) -> bool) -> &Value {
    list.as_array().into_iter().flatten().find(|entry| wanted(entry)).unwrap_or(&Value::Null)
}

impl Deref for Status {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
