//! Which proxy leads to the API server, by kubectl's rules. Pure.
//!
//! kube's own rules differ: they let `NO_PROXY` overrule a `proxy-url`, proxy loopback, miss subdomains and IPv6
//! addresses, and refuse a list that ends in a comma.

use std::net::IpAddr;

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

/// For a library that must be given a proxy. Nothing connects to it.
pub const PLACEHOLDER: &str = "http://proxy.invalid";
const PROXY_URL: &str = "the kubeconfig's proxy-url";

pub struct Proxy {
    /// Its address and credentials.
    pub intercept: Intercept,
    /// The setting that named it.
    source: &'static str,
}

impl Proxy {
    /// `variable` reads the environment.
    pub fn choose(
        server: &Uri,
        proxy_url: Option<String>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let first = |names: [&'static str; 2]| {
            names.into_iter().find_map(|name| Some((name, variable(name).filter(|it| !it.is_empty())?)))
        };
        let from_environment = || {
            let no_proxy = first(["NO_PROXY", "no_proxy"]).unwrap_or_default().1;
            let names = if is_plain(server) { ["HTTP_PROXY", "http_proxy"] } else { ["HTTPS_PROXY", "https_proxy"] };
            first(names).filter(|_| !is_exempt(server, &no_proxy))
        };
        let named = proxy_url.filter(|url| !url.is_empty()).map(|url| (PROXY_URL, url));
        let Some((source, url)) = named.or_else(from_environment) else { return Ok(None) };
        // The message leaves the URL out, since it may hold a password.
        let intercept = parse(&url, server).with_context(|| {
            format!(
                "{source} is not a proxy's URL; write http://, https:// or socks5://, then [USER:PASSWORD@]HOST:PORT"
            )
        })?;
        Ok(Some(Self { intercept, source }))
    }

    pub fn is_socks(&self) -> bool {
        matches!(self.intercept.uri().scheme_str(), Some("socks5" | "socks5h"))
    }

    /// Without the credentials.
    pub fn address(&self) -> Result<Uri> {
        let uri = self.intercept.uri();
        match uri.host().filter(|_| self.is_socks() && uri.port().is_none()) {
            Some(host) => Ok(format!("socks5://{host}:1080").parse()?),
            None => Ok(uri.clone()),
        }
    }

    /// What an error says of a request that failed on this way.
    pub fn blame(&self) -> String {
        let cure = if self.source == PROXY_URL { "correct that setting" } else { "add the API server to NO_PROXY" };
        format!("through the proxy {} from {} (check it, or {cure})", self.intercept.uri(), self.source)
    }
}

fn is_plain(server: &Uri) -> bool {
    server.scheme_str() == Some("http")
}

fn parse(url: &str, server: &Uri) -> Option<Intercept> {
    // A password may hold an `@` that is not escaped.
    let url = url.replacen('@', "%40", url.matches('@').count().saturating_sub(1));
    let url = if url.contains("://") { url } else { format!("http://{url}") };
    let intercept = Matcher::builder().all(url).build().intercept(server)?;
    (!intercept.uri().scheme_str()?.starts_with("socks4")).then_some(intercept)
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = server.port_u16().unwrap_or(if is_plain(server) { 80 } else { 443 });
    if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback()) {
        return true;
    }
    // The library follows curl, which knows no ports and no `*.`, and takes `.example.com` to cover `example.com`.
    let covers = |entry: &str| {
        let name = entry.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(entry);
        !name.strip_prefix('.').is_some_and(|domain| domain.eq_ignore_ascii_case(host))
            && Matcher::builder().all(PLACEHOLDER).no(name).build().intercept(server).is_none()
    };
    no_proxy.split(',').map(str::trim).any(|entry| match split_port(entry) {
        Some((name, wanted)) => wanted == port && name != "*" && covers(name),
        None => entry == "*" || covers(entry),
    })
}

/// Splits `HOST:PORT` and `[ADDRESS]:PORT`, but no bare IPv6 address.
fn split_port(entry: &str) -> Option<(&str, u16)> {
    let (host, port) = entry.rsplit_once(':')?;
    let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    Some((bracketed.or((!host.contains(':')).then_some(host))?, port.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv6_addresses_and_default_ports_are_matched() {
        for (server, no_proxy, expected) in [
            ("https://[fd00::1]:6443", "fd00::1", true),
            ("https://[fd00::1]:6443", "fd00::/64", true),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", true),
            ("https://[fd00::1]:6443", "[fd00::1]:443,fd00::1:6443,fd01::/64", false),
            ("https://[fd00::1]", "a,*", true),
            ("https://[::1]:6443", "", true),
            ("https://api.example.com", "example.com:443", true),
            ("http://api.example.com", "example.com:443,,:80,.", false),
        ] {
            assert_eq!(is_exempt(&server.parse().unwrap(), no_proxy), expected, "{server} {no_proxy}");
        }
    }

    #[test]
    fn socks_has_its_own_default_port_and_no_message_shows_a_password() {
        let choose = |url: &str| Proxy::choose(&Uri::from_static("https://api"), Some(url.into()), |_| None);
        let proxy = choose("socks5://me:secret@proxy").unwrap().unwrap();
        assert_eq!(proxy.address().unwrap(), "socks5://proxy:1080");
        for url in ["ftp://me:secret@proxy", "socks4://me:secret@proxy", "http://me:secret@a b"] {
            let error = format!("{:#}", choose(url).err().unwrap());
            assert!(error.contains("proxy-url") && !(error + &proxy.blame()).contains("secret"), "{url}");
        }
    }
}
