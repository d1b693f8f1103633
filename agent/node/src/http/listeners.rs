//! The ports of the status endpoint and of the metrics.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use berth_policy::masquerade::Policy;
use berth_proto::{
    explain::{Explanation, Question},
    notice::{Notice, Topic},
    status::Status,
    wire::Failure,
};
use futures::future::BoxFuture;
use tokio::{net::TcpListener, sync::watch};

use super::{Source, connections::accept_all, metrics_router, router, serve};
use crate::{
    diagnose::explain,
    health::{StatusRegistry, meters::Meters},
};

const MAX_HTTP_CLIENTS: usize = 64;
const LISTEN_RETRY: Duration = Duration::from_secs(2);

pub async fn serve_status(listener: TcpListener, status: StatusRegistry) {
    serve_router(listener, router(Arc::new(status))).await;
}

pub async fn serve_router(listener: TcpListener, router: axum::Router) {
    accept_all(MAX_HTTP_CLIENTS, listener, move |stream, _| serve(router.clone(), stream)).await;
}

/// Pods must not go without a network for want of this port, so a failure is only a notice.
pub async fn serve_metrics(address: SocketAddr, status: StatusRegistry) {
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) => status.set_notices(
                Topic::Metrics,
                vec![Notice::with_cure(
                    format!("cannot serve metrics on {address}: {error}"),
                    "free that port, or change --metrics-listen",
                )],
            ),
        }
        tokio::time::sleep(LISTEN_RETRY).await;
    };
    status.set_notices(Topic::Metrics, Vec::new());
    serve_router(listener, metrics_router(Arc::new(status))).await;
}

/// Follows the Node from one address to the next.
pub async fn serve_metrics_on_node(
    mut node_address: watch::Receiver<Option<IpAddr>>,
    port: u16,
    cure: &str,
    status: StatusRegistry,
) {
    loop {
        let address = *node_address.borrow_and_update();
        let serving = async {
            match address {
                Some(address) => serve_metrics((address, port).into(), status.clone()).await,
                None => status.set_notices(
                    Topic::Metrics,
                    vec![Notice::with_cure(
                        format!("cannot serve metrics on port {port} until the node has an address"),
                        cure,
                    )],
                ),
            }
            std::future::pending().await
        };
        tokio::select! {
            () = serving => {}
            Ok(()) = node_address.changed() => {}
        }
    }
}

impl Source for StatusRegistry {
    fn status(&self) -> Status {
        self.status()
    }

    fn meters(&self) -> Meters {
        self.meters()
    }

    fn policy(&self) -> Option<Arc<Policy>> {
        self.policy()
    }

    fn stuck(&self) -> Vec<String> {
        self.stuck()
    }

    fn pending(&self) -> Vec<String> {
        self.pending()
    }

    fn explain(&self, question: Question) -> BoxFuture<'static, Result<Explanation, Failure>> {
        Box::pin(explain::answer(self.clone(), question))
    }
}
