//! Keeps other sites out. One whose name resolves to loopback could read the endpoint through a visitor's browser,
//! but cannot choose the Host header.

use std::net::IpAddr;

use axum::http::{Request, header};

pub const REFUSAL: &str = "on loopback, berth answers only to the hosts localhost, 127.0.0.1 and [::1]\n";

/// A request that names no host is not a browser's.
pub fn is_local<B>(request: &Request<B>) -> bool {
    let headers = request.headers().get_all(header::HOST).into_iter().map(|value| value.to_str().unwrap_or_default());
    headers.chain(request.uri().authority().map(|authority| authority.as_str())).all(names_loopback)
}

/// Any port will do, as `kubectl port-forward` has its own.
fn names_loopback(authority: &str) -> bool {
    let with_port = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = with_port.map_or(authority, |(host, _)| host);
    let address = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    host.eq_ignore_ascii_case("localhost") || address.parse().is_ok_and(|it: IpAddr| it.to_canonical().is_loopback())
}
