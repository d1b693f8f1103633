//! The client's connections. kube's own builder cannot log in to a SOCKS proxy, and keeps idle connections too long.

use std::time::Duration;

use anyhow::Result;
use hyper::{
    Uri,
    rt::{Read, Write},
};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{
        self,
        connect::{
            Connection, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use tower::{BoxError, Service, ServiceBuilder, retry::RetryLayer};

use super::proxy::Proxy;

/// Nothing shows that an idle connection has died in silence, so none is used again after this time.
pub const IDLE_CONNECTION_LIFETIME: Duration = Duration::from_secs(8);

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp
}

pub fn direct(config: &Config) -> Result<Client> {
    over(tcp(), None, config)
}

pub fn through(proxy: &Proxy, config: &Config) -> Result<Client> {
    let tcp = tcp();
    if proxy.is_socks() {
        let mut socks = SocksV5::new(proxy.address()?, tcp);
        if let Some((user, password)) = proxy.intercept.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return over(socks, Some(proxy), config);
    }
    // Like kubectl, it checks an https:// proxy against the cluster's certificate authority.
    let mut tunnel = Tunnel::new(proxy.address()?, config.rustls_https_connector_with_connector(tcp)?);
    if let Some(credentials) = proxy.intercept.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    over(tunnel, Some(proxy), config)
}

fn over<C>(connector: C, proxy: Option<&Proxy>, config: &Config) -> Result<Client>
where
    C: Service<Uri, Future: Send, Error: Into<BoxError>> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin,
{
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(connector)?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let http = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_CONNECTION_LIFETIME)
        .build::<_, Body>(connector);
    let blame = proxy.map(Proxy::blame);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(move |error| match &blame {
            Some(blame) => BoxError::from(format!("{blame}: {:#}", anyhow::Error::new(error))),
            None => BoxError::from(error),
        })
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}
