//! A blocking netlink socket.
//!
//! The kernel handles a request inside `send`, so there is nothing to await; and a socket keeps
//! the namespace it was opened in, which an async runtime's shared threads must never enter.

use std::{fmt, io};

use nix::errno::Errno;
use rtnetlink::{
    packet_core::{
        NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
        NetlinkSerializable, NlaBuffer, NlasIterator, Parseable, ParseableParametrized,
    },
    sys::{self, SocketAddr},
};

pub const HEADER: usize = 16;
/// The kernel fills at most 32 KiB at a time.
pub const BUFFER: usize = 64 << 10;
const SMALL_BUFFER: usize = 8 << 10;
const DUMP_TRIES: usize = 20;

#[derive(Debug, thiserror::Error)]
pub struct Error {
    pub errno: Errno,
    detail: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.errno.desc())?;
        if self.detail.is_empty() { Ok(()) } else { write!(formatter, " ({})", self.detail) }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self { errno, detail: String::new() }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Errno::EIO, Errno::from_raw).into()
    }
}

/// Turns the errors that mean "there is no such thing" into None.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error { errno: Errno::ENOENT | Errno::ENODEV | Errno::ESRCH, .. }) => Ok(None),
        result => result.map(Some),
    }
}

/// One message, header included.
#[derive(Clone, Copy)]
pub struct Message<'a>(pub &'a [u8]);

impl<'a> Message<'a> {
    /// Splits what one `recv` gave.
    pub fn all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let len = NetlinkBuffer::new_checked(bytes).ok()?.length() as usize;
            let message = Self(&bytes[..len]);
            bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some(message)
        })
    }

    pub fn kind(self) -> u16 {
        NetlinkBuffer::new(self.0).message_type()
    }

    pub fn sender(self) -> u32 {
        NetlinkBuffer::new(self.0).port_number()
    }

    pub fn payload(self) -> &'a [u8] {
        &self.0[HEADER..]
    }

    /// The attributes behind a fixed header of `skip` bytes.
    pub fn attributes(self, skip: usize) -> &'a [u8] {
        self.payload().get(skip..).unwrap_or_default()
    }

    /// The outcome in a closing message.
    fn outcome(self) -> Result<()> {
        const MESSAGE: u16 = 1;
        let code = word(self.payload(), 0).unwrap_or(0) as i32;
        if code >= 0 {
            return Ok(());
        }
        let explains = NetlinkBuffer::new(self.0).flags() & NLM_F_ACK_TLVS != 0 && self.kind() == NLMSG_ERROR;
        let detail = attribute(self.attributes(4 + HEADER), MESSAGE).filter(|_| explains).map(text);
        Err(Error { errno: Errno::from_raw(-code), detail: detail.unwrap_or_default() })
    }
}

pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(|nla| {
        let nla = nla.ok()?;
        let (kind, len) = (nla.kind(), nla.length().into());
        Some((kind, nla.into_inner().get(4..len)?))
    })
}

pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(this, value)| (this == kind).then_some(value))
}

/// Parses the attributes of these kinds, each alone, so that one which the crate misreads costs only itself.
pub fn typed<'a, T>(bytes: &'a [u8], kinds: &[u16]) -> impl Iterator<Item = T>
where
    T: Parseable<NlaBuffer<&'a [u8]>>,
{
    buffers(bytes).filter(|nla| kinds.contains(&nla.kind())).filter_map(|nla| T::parse(&nla).ok())
}

/// As [`typed`], for attributes whose meaning depends on the message's header.
pub fn typed_with<'a, T, P: Copy>(bytes: &'a [u8], kinds: &[u16], context: P) -> impl Iterator<Item = T>
where
    T: ParseableParametrized<NlaBuffer<&'a [u8]>, P>,
{
    let wanted = buffers(bytes).filter(|nla| kinds.contains(&nla.kind()));
    wanted.filter_map(move |nla| T::parse_with_param(&nla, context).ok())
}

/// The attributes, unparsed.
pub fn buffers(bytes: &[u8]) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
    NlasIterator::new(bytes).map_while(|nla| nla.ok())
}

/// A request's bytes, without the netlink header.
pub fn serialize(message: &impl NetlinkSerializable) -> Vec<u8> {
    let mut body = vec![0; message.buffer_len()];
    message.serialize(&mut body);
    body
}

/// A whole message, as the kernel would send it.
#[cfg(test)]
pub(crate) fn frame(message: &impl NetlinkSerializable) -> Vec<u8> {
    let mut bytes = [vec![0; HEADER], serialize(message)].concat();
    let len = bytes.len() as u32;
    let mut header = NetlinkBuffer::new(&mut bytes);
    header.set_length(len);
    header.set_message_type(message.message_type());
    bytes
}

/// The 32 bits at `offset`, in the host's order.
pub fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

pub struct Socket {
    inner: sys::Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Socket {
    /// Opens in the calling thread's network namespace.
    pub fn open(protocol: isize) -> Result<Self> {
        let inner = sys::Socket::new(protocol)?;
        inner.connect(&SocketAddr::new(0, 0))?;
        inner.set_cap_ack(true)?;
        inner.set_ext_ack(true)?;
        inner.set_netlink_get_strict_chk(true)?;
        Ok(Self { inner, sequence: 0, buffer: Vec::with_capacity(BUFFER) })
    }

    /// For small answers only. The kernel clears as much for each dump as the last read had room for.
    pub fn with_small_buffer(self) -> Self {
        Self { buffer: Vec::with_capacity(SMALL_BUFFER), ..self }
    }

    /// A socket for the notifications of `groups`.
    pub fn subscribe(protocol: isize, groups: &[u32]) -> Result<sys::Socket> {
        let mut socket = sys::Socket::new(protocol)?;
        socket.bind_auto()?;
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        // Where this is not allowed, an overflow only comes sooner.
        _ = nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(1 << 20));
        Ok(socket)
    }

    /// Returns the answer that `read` accepts, if there is one.
    pub fn request<T>(
        &mut self,
        kind: u16,
        flags: u16,
        body: &[u8],
        mut read: impl FnMut(Message) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut answer = None;
        self.exchange(kind, flags | NLM_F_ACK, body, &mut |message| answer = read(message))?;
        Ok(answer)
    }

    /// Starts again if the list changes meanwhile, since the kernel may then skip entries.
    pub fn dump<T>(&mut self, kind: u16, body: &[u8], mut read: impl FnMut(Message) -> Option<T>) -> Result<Vec<T>> {
        for _ in 0..DUMP_TRIES {
            let mut items = Vec::new();
            if self.exchange(kind, NLM_F_DUMP, body, &mut |message| items.extend(read(message)))? {
                return Ok(items);
            }
        }
        Err(Error { errno: Errno::EAGAIN, detail: "the list kept changing while it was read".into() })
    }

    /// Goes on even if the list changes meanwhile.
    pub fn dump_once(&mut self, kind: u16, body: &[u8], mut each: impl FnMut(Message)) -> Result<()> {
        self.exchange(kind, NLM_F_DUMP, body, &mut each).map(drop)
    }

    /// Blocks for messages that the kernel sends unasked. Those that did not fit the queue are lost in silence.
    pub fn receive(&mut self) -> Result<impl Iterator<Item = Message<'_>>> {
        self.buffer.clear();
        match self.inner.recv(&mut self.buffer, 0).map_err(Error::from) {
            Err(error) if ![Errno::EINTR, Errno::ENOBUFS].contains(&error.errno) => Err(error),
            _ => Ok(Message::all(&self.buffer)),
        }
    }

    /// Returns whether the answer was consistent.
    fn exchange(&mut self, kind: u16, flags: u16, body: &[u8], each: &mut dyn FnMut(Message)) -> Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = [&[0; HEADER], body].concat();
        let len = request.len() as u32;
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_length(len);
        header.set_message_type(kind);
        header.set_flags(flags | NLM_F_REQUEST);
        header.set_sequence_number(self.sequence);
        self.inner.send(&request, 0)?;

        let mut consistent = true;
        loop {
            self.buffer.clear();
            match self.inner.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            for message in Message::all(&self.buffer) {
                let header = NetlinkBuffer::new(message.0);
                if header.sequence_number() != self.sequence {
                    continue;
                }
                consistent &= header.flags() & NLM_F_DUMP_INTR == 0;
                match message.kind() {
                    NLMSG_ERROR | NLMSG_DONE => return message.outcome().map(|()| consistent),
                    _ => each(message),
                }
            }
        }
    }
}
