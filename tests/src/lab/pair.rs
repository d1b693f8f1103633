//! Both ends of one flow, for one thread to drive.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};

use socket2::Socket;

use super::{Netns, PATIENCE, Protocol};

/// Two sockets that are connected to each other.
pub struct Pair {
    pub client: Socket,
    pub server: Socket,
}

impl Pair {
    /// Connects from `client` to a free port of `ip` in `server`.
    #[track_caller]
    pub fn open(protocol: Protocol, client: &Netns, server: &Netns, ip: IpAddr) -> Self {
        let listener = Listener::bind(protocol, server, SocketAddr::new(ip, 0));
        let address = listener.address;
        listener.pair(client, None, address)
    }

    /// Sends `payload` there and back, and checks it at both ends. It must fit the sockets' buffers.
    pub fn round_trip(&self, payload: &[u8]) -> io::Result<()> {
        deliver(&self.client, &self.server, payload)?;
        deliver(&self.server, &self.client, payload)
    }

    /// The client's own address.
    pub fn local(&self) -> SocketAddr {
        inet(self.client.local_addr())
    }

    /// The address that the client called.
    pub fn called(&self) -> SocketAddr {
        inet(self.client.peer_addr())
    }

    /// The client's address as the server sees it.
    pub fn source(&self) -> SocketAddr {
        inet(self.server.peer_addr())
    }
}

/// Sends `payload` from one socket and checks that it is what the other receives next.
pub fn deliver(mut from: &Socket, mut to: &Socket, payload: &[u8]) -> io::Result<()> {
    let mut received = vec![0; payload.len()];
    from.write_all(payload)?;
    to.read_exact(&mut received)?;
    if received == payload { Ok(()) } else { Err(io::Error::other("what arrived differs from what was sent")) }
}

/// The server's end of a [`Pair`], before it has a client.
pub struct Listener {
    pub socket: Socket,
    pub address: SocketAddr,
    protocol: Protocol,
}

impl Listener {
    #[track_caller]
    pub fn bind(protocol: Protocol, netns: &Netns, address: SocketAddr) -> Self {
        let socket =
            patient_socket(protocol, netns, address, Some(address)).expect("the server's address can be bound");
        if protocol == Protocol::Tcp {
            socket.listen(128).expect("a bound socket can listen");
        }
        Self { address: inet(socket.local_addr()), socket, protocol }
    }

    /// Takes a client in `netns`, bound to `local` if given, that calls an address which leads here.
    #[track_caller]
    pub fn pair(&self, netns: &Netns, local: Option<SocketAddr>, call: SocketAddr) -> Pair {
        match self.try_pair(netns, local, call) {
            Ok(pair) => pair,
            Err(error) => panic!("cannot reach {} by calling {call} over {:?}: {error}", self.address, self.protocol),
        }
    }

    fn try_pair(&self, netns: &Netns, local: Option<SocketAddr>, call: SocketAddr) -> io::Result<Pair> {
        let client = patient_socket(self.protocol, netns, call, local)?;
        client.connect(&call.into())?;
        let server = if self.protocol == Protocol::Tcp {
            self.socket.accept()?.0
        } else {
            client.send(b"hello")?;
            self.socket.connect(&self.socket.peek_sender()?)?;
            (&self.socket).read_exact(&mut [0; 5])?;
            self.socket.try_clone()?
        };
        Ok(Pair { client, server })
    }
}

fn patient_socket(
    protocol: Protocol,
    netns: &Netns,
    like: SocketAddr,
    local: Option<SocketAddr>,
) -> io::Result<Socket> {
    let socket = protocol.socket(netns, like)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    if protocol == Protocol::Tcp {
        socket.set_tcp_nodelay(true)?;
        socket.set_reuse_address(true)?;
    }
    if let Some(local) = local {
        socket.bind(&local.into())?;
    }
    Ok(socket)
}

fn inet(address: io::Result<socket2::SockAddr>) -> SocketAddr {
    address.ok().and_then(|address| address.as_socket()).expect("an IP socket with that address")
}
