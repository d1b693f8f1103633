//! The protocol on the agent's socket: one line of JSON each way.
//!
//! Both ends ignore fields that they do not know and default those that are missing, so a plugin
//! and an agent of neighbouring releases work together.
//!
//! An ADD's first bytes carry the open namespace as `SCM_RIGHTS`, because the agent's container may not see its path.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    attachment::{Key, Network, Sandbox},
    explain::Question,
    history::Endpoint,
};

pub const DEFAULT_SOCKET: &str = "/run/berth/agent.sock";
/// Enough for a GC that lists 10,000 attachments.
pub const MAX_REQUEST: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "camelCase")]
pub enum Request {
    Add(Add),
    Del {
        key: Key,
    },
    Check {
        key: Key,
    },
    /// Frees every attachment of the network that is not listed.
    Gc {
        valid: Vec<Key>,
        #[serde(default)]
        network: Network,
    },
    /// CNI's STATUS.
    Ready,
    /// The document at `/status`.
    Status,
    /// The same with typed notices, for `berth doctor`.
    Details,
    Explain(Question),
    /// Brings the files of the history up to date, for a question about this endpoint.
    SyncHistory(Endpoint),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Add {
    pub key: Key,
    pub sandbox: Sandbox,
    #[serde(default)]
    pub requested: Vec<IpAddr>,
    /// Whether the pod's annotations name claims, classes or an IPAMClaim.
    #[serde(default, rename = "namesClaims")]
    pub names_claims: bool,
    /// Whether the caller passed no annotations, so that the agent must find them.
    #[serde(default, rename = "lacksAnnotations")]
    pub lacks_annotations: bool,
}

/// The answer to ADD and CHECK.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attached {
    pub addresses: Vec<IpAddr>,
    pub host_interface: String,
    pub host_mac: String,
    pub pod_mac: String,
    pub mtu: u32,
    /// The gateways of the default routes that this attachment carries.
    #[serde(default)]
    pub gateways: Vec<IpAddr>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Response<T> {
    Ok(T),
    Error(Failure),
}

impl<T> From<Result<T, Failure>> for Response<T> {
    fn from(result: Result<T, Failure>) -> Self {
        result.map_or_else(Self::Error, Self::Ok)
    }
}

/// A CNI error code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(pub u32);

impl Code {
    pub const VERSION: Self = Self(1);
    pub const UNKNOWN_CONTAINER: Self = Self(3);
    pub const ENVIRONMENT: Self = Self(4);
    pub const IO: Self = Self(5);
    pub const DECODING: Self = Self(6);
    pub const INVALID_CONFIG: Self = Self(7);
    pub const TRY_LATER: Self = Self(11);
    pub const UNAVAILABLE: Self = Self(50);
    pub const FULL: Self = Self(100);
    pub const TAKEN: Self = Self(101);
    pub const EXISTS: Self = Self(102);
    pub const KERNEL: Self = Self(103);

    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_from_a_neighbouring_release_is_understood() {
        let older = r#"{"op":"add","key":{"containerID":"c","ifname":"eth0"},"sandbox":{"netns":"/n"}}"#;
        let newer =
            r#"{"op":"add","x":1,"key":{"containerID":"c","ifname":"eth0","x":1},"sandbox":{"netns":"/n","x":[]}}"#;
        let read = |text| serde_json::from_str::<Request>(text).unwrap();
        assert_eq!(read(older), read(newer));
        assert_eq!(read(r#"{"op":"ready","x":1}"#), Request::Ready);
    }

    #[test]
    fn an_answer_from_a_later_release_is_understood() {
        let text = r#"{"error":{"code":177,"message":"new","x":1}}"#;
        assert_eq!(serde_json::from_str::<Response<()>>(text).unwrap(), Response::Error(Code(177).because("new")));
    }
}
