//! An HTTP CONNECT and SOCKS5 proxy that leads to one server, whatever a client asks for.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use berth_tests::lab::Netns;
use socket2::SockRef;

pub struct ProxyServer {
    listener: TcpListener,
    requests: Arc<Mutex<Vec<String>>>,
    /// A connection passes data only while this is what it was when the connection began.
    epoch: Arc<AtomicUsize>,
}

impl ProxyServer {
    /// Listens on the namespace's loopback.
    pub fn start(netns: &Netns, server: SocketAddr) -> Self {
        let listener = netns.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        let proxy = Self { listener: listener.try_clone().unwrap(), requests: Arc::default(), epoch: Arc::default() };
        let (requests, epoch) = (proxy.requests.clone(), proxy.epoch.clone());
        netns.spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let (requests, epoch) = (requests.clone(), epoch.clone());
                thread::spawn(move || serve(&client, server, &requests, &epoch));
            }
        });
        proxy
    }

    pub fn address(&self) -> String {
        self.listener.local_addr().unwrap().to_string()
    }

    /// From now on they pass nothing on, not even their end. New connections work.
    pub fn silence_open_connections(&self) {
        self.epoch.fetch_add(1, Ordering::SeqCst);
    }

    /// The distinct requests since the last call, each as `PROTOCOL HOST:PORT [CREDENTIALS]`.
    pub fn take_requests(&self) -> Vec<String> {
        let mut requests = std::mem::take(&mut *self.requests.lock().unwrap());
        requests.dedup();
        requests
    }
}

impl Drop for ProxyServer {
    fn drop(&mut self) {
        // This ends the thread that accepts.
        _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn serve(
    mut client: &TcpStream,
    server: SocketAddr,
    requests: &Mutex<Vec<String>>,
    epoch: &AtomicUsize,
) -> io::Result<()> {
    let (request, answer): (_, &[u8]) = match take(client, 1)?[0] {
        5 => (read_socks(client)?, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]),
        _ => (read_connect(client)?, b"HTTP/1.1 200 OK\r\n\r\n"),
    };
    requests.lock().unwrap().push(request.trim_end().into());
    let server = TcpStream::connect(server)?;
    client.write_all(answer)?;
    let began = epoch.load(Ordering::SeqCst);
    let is_live = || epoch.load(Ordering::SeqCst) == began;
    let relay = |mut from: &TcpStream, mut to: &TcpStream| {
        let mut buffer = [0; 8192];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if is_live() && to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        if is_live() { to.shutdown(Shutdown::Both) } else { Ok(()) }
    };
    thread::scope(|scope| {
        scope.spawn(|| relay(client, &server));
        relay(&server, client)
    })
}

fn take(mut client: &TcpStream, count: u8) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count.into()];
    client.read_exact(&mut bytes).map(|()| bytes)
}

/// A length, then that many bytes.
fn take_text(client: &TcpStream) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&take(client, take(client, 1)?[0])?).into_owned())
}

fn read_connect(client: &TcpStream) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && head.len() < 4096 {
        head.push(take(client, 1)?[0].into());
    }
    let credentials = head.lines().find_map(|line| line.strip_prefix("Proxy-Authorization: "));
    Ok(format!("http {} {}", head.split(' ').nth(1).unwrap_or_default(), credentials.unwrap_or_default()))
}

fn read_socks(mut client: &TcpStream) -> io::Result<String> {
    const PASSWORD: u8 = 2;
    let logs_in = take_text(client)?.contains(char::from(PASSWORD));
    client.write_all(&[5, if logs_in { PASSWORD } else { 0 }])?;
    let mut credentials = String::new();
    if logs_in {
        take(client, 1)?;
        credentials = format!("{}:{}", take_text(client)?, take_text(client)?);
        client.write_all(&[1, 0])?;
    }
    let host = match take(client, 4)?[3] {
        1 => Ipv4Addr::from(<[u8; 4]>::try_from(take(client, 4)?).unwrap()).to_string(),
        _ => take_text(client)?,
    };
    let port = take(client, 2)?;
    Ok(format!("socks5 {host}:{} {credentials}", u16::from_be_bytes([port[0], port[1]])))
}
