//! Plain HTTP to a server on a namespace's loopback.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use super::{Netns, PATIENCE};

/// The status code and the body of the answer. `body` is a media type and the text to send.
pub fn http(
    netns: &Netns,
    port: u16,
    method: &str,
    path: &str,
    body: Option<(&str, &str)>,
) -> io::Result<(u16, String)> {
    let mut stream = netns.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let rest = match body {
        Some((kind, text)) => format!("Content-Type: {kind}\r\nContent-Length: {}\r\n\r\n{text}", text.len()),
        None => "\r\n".to_owned(),
    };
    // Version 1.0 rules out chunks, and ends the answer by closing.
    stream.write_all(format!("{method} {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n{rest}").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let parsed = response
        .split_once("\r\n\r\n")
        .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned())));
    parsed.ok_or_else(|| io::Error::other(format!("not an HTTP response: {response:?}")))
}
