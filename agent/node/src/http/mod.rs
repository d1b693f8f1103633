//! The read-only HTTP endpoint.

pub mod connections;
mod host;
pub mod listeners;
mod metrics;
mod page;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Query, Request, State},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use berth_policy::masquerade::Policy;
use berth_proto::{
    explain::{Explanation, Question},
    status::Status,
    wire::{Code, Failure},
};
use futures::future::BoxFuture;
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use serde_json::json;
use tokio::{net::TcpStream, sync::Mutex};

use crate::health::meters::Meters;

/// A connection serves one request, within this time and this size.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 << 10;

/// What the endpoint shows.
pub trait Source: Send + Sync {
    fn status(&self) -> Status;
    fn meters(&self) -> Meters;
    fn policy(&self) -> Option<Arc<Policy>>;
    fn explain(&self, question: Question) -> BoxFuture<'static, Result<Explanation, Failure>>;
    /// Why the agent should be restarted.
    fn stuck(&self) -> Vec<String>;
    /// Why it is not ready.
    fn pending(&self) -> Vec<String>;
}

#[derive(Clone)]
struct Endpoint {
    source: Arc<dyn Source>,
    turn: Arc<Mutex<()>>,
}

type Shared = State<Endpoint>;

impl Endpoint {
    fn new(source: Arc<dyn Source>) -> Self {
        Self { source, turn: Arc::default() }
    }

    /// Keeps slow answers off the thread that serves ADD. They take turns, so that however many clients
    /// there are, they have one thread. A turn outlasts a client that hangs up.
    async fn aside(self, answer: impl FnOnce(&dyn Source) -> Response + Send + 'static) -> Response {
        let turn = self.turn.lock_owned().await;
        let answer = tokio::task::spawn_blocking(move || (answer(&*self.source), turn).0).await;
        answer.unwrap_or_else(|_| StatusCode::SERVICE_UNAVAILABLE.into_response())
    }
}

/// For `--listen`.
pub fn router(source: Arc<dyn Source>) -> Router {
    let routes = "berth serves /, /status, /policy, /explain, /metrics, /healthz and /readyz\n";
    Router::new()
        .route("/", get(async || page::page()))
        .route("/healthz", get(async |it: Shared| probe(it.source.stuck())))
        .route("/readyz", get(async |it: Shared| probe(it.source.pending())))
        .route("/status", get(async |State(it): Shared| it.aside(|it| Json(it.status()).into_response()).await))
        .route("/policy", get(async |it: Shared| page::policy(it.source.policy().as_deref())))
        .route("/explain", get(explain))
        .route("/metrics", get(scrape))
        .fallback(async move || (StatusCode::NOT_FOUND, routes))
        .with_state(Endpoint::new(source))
}

/// For `--metrics-listen`, which other hosts reach, and so names no pod.
pub fn metrics_router(source: Arc<dyn Source>) -> Router {
    Router::new()
        .route("/metrics", get(scrape))
        .fallback(async || (StatusCode::NOT_FOUND, "berth serves only /metrics here\n"))
        .with_state(Endpoint::new(source))
}

fn probe(faults: Vec<String>) -> impl IntoResponse {
    if faults.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, faults.join("\n") + "\n")
    }
}

async fn scrape(State(endpoint): Shared) -> Response {
    endpoint.aside(|source| metrics::answer(source.meters())).await
}

async fn explain(State(endpoint): Shared, Query(question): Query<Question>) -> Response {
    match endpoint.source.explain(question).await {
        Ok(explanation) => Json(explanation).into_response(),
        Err(Failure { code, message }) => {
            let status = match code {
                Code::UNKNOWN_CONTAINER => StatusCode::NOT_FOUND,
                Code::DECODING | Code::INVALID_CONFIG => StatusCode::BAD_REQUEST,
                _ => StatusCode::SERVICE_UNAVAILABLE,
            };
            (status, Json(json!({"error": message}))).into_response()
        }
    }
}

pub async fn serve(router: Router, stream: TcpStream) {
    let is_loopback = stream.local_addr().map_or(true, |address| address.ip().to_canonical().is_loopback());
    let router = TowerToHyperService::new(router);
    let answer = service_fn(|request: Request<Incoming>| {
        let routed = (!is_loopback || host::is_local(&request)).then(|| router.call(request));
        async {
            let mut response = match routed {
                Some(routed) => routed.await?,
                None => (StatusCode::FORBIDDEN, host::REFUSAL).into_response(),
            };
            response.headers_mut().extend([
                (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
                (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
            ]);
            Ok::<_, std::convert::Infallible>(response)
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST);
    _ = tokio::time::timeout(TIMEOUT, http.serve_connection(TokioIo::new(stream), answer)).await;
}
