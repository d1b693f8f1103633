//! Echo servers that tell their clients the source they saw, and those clients.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use super::{Netns, PATIENCE, wait_some};

/// The datagram that asks a server for its sender's address.
const WHO_AM_I: &[u8] = b"?";
/// The length to which a server pads the address that it tells.
const GREETING: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }

    /// A new socket inside `netns`, for the family of `address`.
    pub fn socket(self, netns: &Netns, address: SocketAddr) -> io::Result<Socket> {
        let kind = if self == Self::Tcp { Type::STREAM } else { Type::DGRAM };
        netns.enter(|| Socket::new(Domain::for_address(address), kind, None))
    }
}

#[derive(Default)]
struct Seen {
    sources: Mutex<BTreeSet<SocketAddr>>,
    streams: Mutex<Vec<Weak<TcpStream>>>,
}

impl Seen {
    fn note(&self, source: SocketAddr) {
        self.sources.lock().expect("no holder panics").insert(source);
    }
}

/// A TCP and a UDP echo server on one address and port, until dropped.
pub struct Echo {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
    datagrams: Arc<UdpSocket>,
    seen: Arc<Seen>,
    threads: Vec<JoinHandle<()>>,
}

impl Echo {
    /// Serves on a free port of `ip`.
    #[track_caller]
    pub fn start(netns: &Netns, ip: IpAddr) -> Self {
        let bound = (0..16).map(|_| Self::bind(netns, SocketAddr::new(ip, 0))).find(Result::is_ok);
        bound.unwrap_or_else(|| Self::bind(netns, SocketAddr::new(ip, 0))).expect("the server's address can be bound")
    }

    #[track_caller]
    pub fn start_on(netns: &Netns, address: SocketAddr) -> Self {
        Self::bind(netns, address).expect("the server's address can be bound")
    }

    fn bind(netns: &Netns, address: SocketAddr) -> io::Result<Self> {
        let listener = Arc::new(netns.enter(|| TcpListener::bind(address))?);
        let address = listener.local_addr()?;
        let datagrams = Arc::new(netns.enter(|| UdpSocket::bind(address))?);
        let seen = Arc::<Seen>::default();
        let tcp = (listener.clone(), seen.clone());
        let udp = (datagrams.clone(), seen.clone());
        let threads =
            vec![thread::spawn(move || serve_tcp(&tcp.0, &tcp.1)), thread::spawn(move || serve_udp(&udp.0, &udp.1))];
        Ok(Self { address, listener, datagrams, seen, threads })
    }

    /// Every address and port that has connected or sent a datagram.
    pub fn sources(&self) -> BTreeSet<SocketAddr> {
        self.seen.sources.lock().expect("no holder panics").clone()
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        // Shutting down wakes a blocked reader, even where it reports that nothing is connected.
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
        let _ = SockRef::from(&*self.datagrams).shutdown(Shutdown::Both);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        for stream in self.seen.streams.lock().expect("no holder panics").iter().filter_map(Weak::upgrade) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

fn greeting(source: SocketAddr) -> String {
    format!("{:GREETING$}", source.to_string())
}

fn serve_tcp(listener: &TcpListener, seen: &Seen) {
    while let Ok((stream, source)) = listener.accept() {
        seen.note(source);
        let stream = Arc::new(stream);
        seen.streams.lock().expect("no holder panics").push(Arc::downgrade(&stream));
        thread::spawn(move || -> io::Result<()> {
            let mut stream = &*stream;
            stream.set_nodelay(true)?;
            stream.write_all(greeting(source).as_bytes())?;
            let mut buffer = vec![0; 1 << 16];
            while let length @ 1.. = stream.read(&mut buffer)? {
                stream.write_all(&buffer[..length])?;
            }
            Ok(())
        });
    }
}

fn serve_udp(socket: &UdpSocket, seen: &Seen) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok((length, source)) = socket.recv_from(&mut buffer) {
        seen.note(source);
        // A reply that cannot be sent is a lost datagram, which the client reports.
        let _ = match &buffer[..length] {
            WHO_AM_I => socket.send_to(greeting(source).as_bytes(), source),
            payload => socket.send_to(payload, source),
        };
    }
}

/// A client of an [`Echo`]. Its socket is connected, so it hears only the address that it called.
pub struct Connection {
    pub socket: Socket,
    pub protocol: Protocol,
    /// The client's address as the server saw it.
    pub source: SocketAddr,
}

impl Connection {
    pub fn open(netns: &Netns, protocol: Protocol, server: SocketAddr) -> io::Result<Self> {
        Self::over(protocol.socket(netns, server)?, server, PATIENCE)
    }

    /// Connects from a chosen address and port.
    pub fn open_from(netns: &Netns, protocol: Protocol, local: SocketAddr, server: SocketAddr) -> io::Result<Self> {
        let socket = protocol.socket(netns, server)?;
        socket.set_reuse_address(true)?;
        socket.bind(&local.into())?;
        Self::over(socket, server, PATIENCE)
    }

    /// Connects a prepared socket. `timeout` bounds this and every later exchange.
    pub fn over(socket: Socket, server: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let protocol = if socket.r#type()? == Type::STREAM { Protocol::Tcp } else { Protocol::Udp };
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        socket.connect_timeout(&server.into(), timeout)?;
        match protocol {
            Protocol::Tcp => socket.set_tcp_nodelay(true)?,
            Protocol::Udp => (&socket).write_all(WHO_AM_I)?,
        }
        let mut told = [0; GREETING];
        (&socket).read_exact(&mut told)?;
        let source = String::from_utf8_lossy(&told).trim().parse().map_err(io::Error::other)?;
        Ok(Self { socket, protocol, source })
    }

    pub fn local(&self) -> SocketAddr {
        self.socket.local_addr().ok().and_then(|address| address.as_socket()).expect("an IP socket")
    }

    /// Sends `payload`, of at most 64 kB, and checks that the same comes back.
    pub fn round_trip(&self, payload: &[u8]) -> io::Result<()> {
        let mut reply = vec![0; payload.len()];
        (&self.socket).write_all(payload)?;
        (&self.socket).read_exact(&mut reply)?;
        if reply == payload { Ok(()) } else { Err(io::Error::other("the echo differs from what was sent")) }
    }

    /// Makes `count` round trips with distinct payloads of `size` bytes, eight at least.
    pub fn round_trips(&self, count: u64, size: usize) -> io::Result<()> {
        let mut payload = vec![0; size];
        fastrand::Rng::with_seed(count).fill(&mut payload);
        (0..count).try_for_each(|serial| {
            payload[..8].copy_from_slice(&serial.to_be_bytes());
            self.round_trip(&payload)
        })
    }
}

/// The source that an [`Echo`] sees for a new flow. It gives up after five seconds, so it suits
/// [`wait_for`](super::wait_for) and flows that should fail; [`Connection::open`] is patient.
pub fn source_seen(netns: &Netns, protocol: Protocol, server: SocketAddr) -> io::Result<SocketAddr> {
    Ok(Connection::over(protocol.socket(netns, server)?, server, Duration::from_secs(5))?.source)
}

/// Waits until both protocols get through to an [`Echo`], and returns the source that it saw.
#[track_caller]
pub fn wait_reached(client: &Netns, server: SocketAddr) -> IpAddr {
    let [tcp, udp] = Protocol::BOTH.map(|protocol| {
        wait_some(&format!("{protocol:?} to reach {server}"), || source_seen(client, protocol, server).ok()).ip()
    });
    assert_eq!(tcp, udp);
    tcp
}

/// Serves on `address` in `server`, waits until `client` gets through, and returns the source that was seen.
#[track_caller]
pub fn reach(client: &Netns, server: &Netns, address: IpAddr) -> IpAddr {
    let echo = Echo::start(server, address);
    wait_reached(client, echo.address)
}
