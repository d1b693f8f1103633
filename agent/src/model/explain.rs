//! What `berth explain` asks, and its answer.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    /// `namespace/name`, a container ID or one of the pod's addresses.
    pub pod: String,
    /// An address, perhaps with a port.
    pub destination: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Explanation {
    pub summary: String,
    pub steps: Vec<Step>,
}

/// One thing that happens to the traffic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub topic: String,
    pub text: String,
}
