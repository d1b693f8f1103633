//! The read-only HTTP endpoint.

pub mod connections;

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, http::StatusCode, response::IntoResponse, routing::get};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::TcpStream;

use crate::model::status::Status;

/// A connection serves one request, within this time and this size.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 << 10;

/// What the endpoint shows.
pub trait Source: Send + Sync {
    fn status(&self) -> Status;
    /// Why the agent should be restarted.
    fn stuck(&self) -> Vec<String>;
    /// Why it is not ready.
    fn pending(&self) -> Vec<String>;
}

type Shared = State<Arc<dyn Source>>;

pub fn router(source: Arc<dyn Source>) -> Router {
    Router::new()
        .route("/healthz", get(async |source: Shared| probe(source.stuck())))
        .route("/readyz", get(async |source: Shared| probe(source.pending())))
        .route("/status", get(async |source: Shared| Json(source.status())))
        .fallback(async || (StatusCode::NOT_FOUND, "berth serves /healthz, /readyz and /status\n"))
        .with_state(source)
}

fn probe(faults: Vec<String>) -> impl IntoResponse {
    if faults.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, faults.join("\n") + "\n")
    }
}

pub async fn serve(router: Router, stream: TcpStream) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST);
    _ = tokio::time::timeout(PATIENCE, http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)))
        .await;
}
