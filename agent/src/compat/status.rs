use std::sync::Arc;

use axum::Router;
pub use berth_node::http::serve;
use berth_node::{health::meters, http};
use berth_policy::masquerade::Policy;
use berth_proto::{
    explain::{Explanation, Question},
    wire::Failure,
};
use futures::future::BoxFuture;

use super::model::status::{Meters, Status};

pub mod connections {
    pub use berth_node::http::connections::{Listener, Reprieve, accept_all};
}

#[deprecated = "kept only for older programs"]
pub trait Source: Send + Sync {
    fn status(&self) -> Status;
    fn meters(&self) -> Meters;
    fn policy(&self) -> Option<Arc<Policy>>;
    fn explain(&self, question: Question) -> BoxFuture<'static, Result<Explanation, Failure>>;
    fn stuck(&self) -> Vec<String>;
    fn pending(&self) -> Vec<String>;
}

#[deprecated = "kept only for older programs"]
pub fn router(source: Arc<dyn Source>) -> Router {
    http::router(Arc::new(OldSource(source)))
}

#[deprecated = "kept only for older programs"]
pub fn metrics_router(source: Arc<dyn Source>) -> Router {
    http::metrics_router(Arc::new(OldSource(source)))
}

struct OldSource(Arc<dyn Source>);

impl http::Source for OldSource {
    fn status(&self) -> berth_proto::status::Status {
        self.0.status().into()
    }

    fn meters(&self) -> meters::Meters {
        self.0.meters().into()
    }

    fn policy(&self) -> Option<Arc<Policy>> {
        self.0.policy()
    }

    fn explain(&self, question: Question) -> BoxFuture<'static, Result<Explanation, Failure>> {
        self.0.explain(question)
    }

    fn stuck(&self) -> Vec<String> {
        self.0.stuck()
    }

    fn pending(&self) -> Vec<String> {
        self.0.pending()
    }
}
