//! Long flows that run in the background and count what they lose.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Connection, Netns, Protocol, wait_for};

/// A datagram counts as lost after this long, unless its echo still comes.
const ECHO_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Progress {
    stop: AtomicBool,
    sent: AtomicU64,
    echoed: AtomicU64,
}

/// Round trips to an [`Echo`](super::Echo), about one a millisecond, until stopped or dropped.
pub struct Flow {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

/// How a [`Flow`] went. TCP hides loss, so there only `error` tells.
#[derive(Debug)]
pub struct FlowReport {
    pub sent: u64,
    pub lost: u64,
    /// What ended the flow early, such as a reset.
    pub error: Option<io::Error>,
}

impl FlowReport {
    #[track_caller]
    pub fn assert_unbroken(&self) {
        assert!(self.sent > 0 && self.lost == 0 && self.error.is_none(), "the flow suffered: {self:?}");
    }
}

impl Flow {
    #[track_caller]
    pub fn start(netns: &Netns, protocol: Protocol, server: SocketAddr) -> Self {
        Self::over(Connection::open(netns, protocol, server).expect("the flow can start"))
    }

    pub fn over(connection: Connection) -> Self {
        let progress = Arc::<Progress>::default();
        let shared = progress.clone();
        Self { progress, thread: Some(thread::spawn(move || run(&connection, &shared))) }
    }

    /// Round trips completed so far.
    pub fn echoed(&self) -> u64 {
        self.progress.echoed.load(Relaxed)
    }

    /// Waits for `count` more round trips, or for the flow to break.
    #[track_caller]
    pub fn advance(&self, count: u64) {
        let goal = self.echoed() + count;
        wait_for("the flow to advance", || {
            self.echoed() >= goal || self.thread.as_ref().is_none_or(JoinHandle::is_finished)
        });
    }

    pub fn stop(mut self) -> FlowReport {
        self.progress.stop.store(true, Relaxed);
        let error = self.thread.take().and_then(|thread| thread.join().expect("the flow does not panic").err());
        let sent = self.progress.sent.load(Relaxed);
        FlowReport { sent, lost: sent.saturating_sub(self.echoed()), error }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.progress.stop.store(true, Relaxed);
    }
}

fn run(connection: &Connection, progress: &Progress) -> io::Result<()> {
    if connection.protocol == Protocol::Udp {
        connection.socket.set_read_timeout(Some(ECHO_TIMEOUT))?;
    }
    while !progress.stop.load(Relaxed) {
        let serial = progress.sent.fetch_add(1, Relaxed).to_be_bytes();
        (&connection.socket).write_all(&serial)?;
        let mut echo = [0xff; 8];
        while echo != serial {
            match (&connection.socket).read_exact(&mut echo) {
                Ok(()) => progress.echoed.fetch_add(1, Relaxed),
                Err(error) if error.kind() == ErrorKind::WouldBlock && connection.protocol == Protocol::Udp => break,
                Err(error) => return Err(error),
            };
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
