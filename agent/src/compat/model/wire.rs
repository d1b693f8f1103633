use std::net::IpAddr;

pub use berth_proto::wire::{Attached, Code, DEFAULT_SOCKET, Failure, MAX_REQUEST, Response};
use berth_proto::{
    attachment::{Key, Network},
    explain::Question,
    wire as today,
};
use serde::{Deserialize, Serialize};

use super::attachment::Sandbox;

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "camelCase")]
pub enum Request {
    Add(Add),
    Del { key: Key },
    Check { key: Key },
    Gc { valid: Vec<Key> },
    Ready,
    Status,
    Explain(Question),
}

impl From<Request> for today::Request {
    fn from(request: Request) -> Self {
        match request {
            Request::Add(add) => Self::Add(add.into()),
            Request::Del { key } => Self::Del { key },
            Request::Check { key } => Self::Check { key },
            Request::Gc { valid } => Self::Gc { valid, network: Network::default() },
            Request::Ready => Self::Ready,
            Request::Status => Self::Status,
            Request::Explain(question) => Self::Explain(question),
        }
    }
}

old_struct! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    Add = today::Add {
        key: Key,
        sandbox: Sandbox,
        #[serde(default)]
        requested: Vec<IpAddr>,
        #[serde(default, rename = "namesClaims")]
        names_claims: bool,
    }
    added { lacks_annotations: false }
}
