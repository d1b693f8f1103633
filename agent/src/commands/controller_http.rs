//! The controller's probes and metrics.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use axum::{
    Router,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use berth_controller::Controller;
use berth_node::{http::listeners::serve_router, settings::MetricsAddress};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

type Question = (fn(&Controller) -> Response, oneshot::Sender<Response>);

/// Ends only if it cannot listen. The controller's own task gives the answers, so a probe fails if that is stuck.
pub async fn serve(address: Option<MetricsAddress>, controller: &Controller) -> Result<()> {
    let addresses: Vec<SocketAddr> = match address {
        None => return std::future::pending().await,
        Some(MetricsAddress::Fixed(address)) => vec![address],
        // The second is for a kernel without IPv6.
        Some(MetricsAddress::OfNode(port)) => {
            vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
        }
    };
    let listener = TcpListener::bind(&*addresses).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}; free it, or change --listen", addresses[0]))?;
    let (ask, mut questions) = mpsc::channel::<Question>(1);
    let route = |answer: fn(&Controller) -> Response| {
        let ask = ask.clone();
        get(async move || {
            let (reply, response) = oneshot::channel();
            _ = ask.send((answer, reply)).await;
            response.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
        })
    };
    let router = Router::new()
        .route("/healthz", route(|_| "ok\n".into_response()))
        .route("/readyz", route(readiness))
        .route("/metrics", route(metrics))
        .fallback(async || (StatusCode::NOT_FOUND, "berth's controller serves /metrics, /healthz and /readyz\n"));
    let answer = async {
        while let Some((answer, reply)) = questions.recv().await {
            _ = reply.send(answer(controller));
        }
    };
    tokio::join!(serve_router(listener, router), answer);
    Ok(())
}

fn readiness(controller: &Controller) -> Response {
    match controller.is_ready() {
        true => "ok\n".into_response(),
        false => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the API server; the log says why\n").into_response(),
    }
}

fn metrics(controller: &Controller) -> Response {
    let text = controller.metrics().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    text.map(|text| ([(header::CONTENT_TYPE, Controller::METRICS_TYPE)], text)).into_response()
}
