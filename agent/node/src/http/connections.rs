//! Bounds a listener's connections so that stuck clients hold up nobody.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    task::AbortHandle,
};

pub trait Listener {
    type Stream;

    fn next(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn next(&self) -> io::Result<TcpStream> {
        Ok(self.accept().await?.0)
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn next(&self) -> io::Result<UnixStream> {
        Ok(self.accept().await?.0)
    }
}

/// Spares a connection from eviction, once its client has done its part.
#[derive(Clone, Default)]
pub struct Reprieve(Arc<AtomicBool>);

impl Reprieve {
    pub fn grant(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Serves connections for ever. Past `limit`, a new one evicts the oldest without a reprieve;
/// refusing it instead would let idle clients shut out the kubelet.
pub async fn accept_all<L: Listener, F: Future<Output = ()> + Send + 'static>(
    limit: usize,
    listener: L,
    serve: impl Fn(L::Stream, Reprieve) -> F,
) {
    let mut open: VecDeque<(AbortHandle, Reprieve)> = VecDeque::new();
    loop {
        open.retain(|(task, _)| !task.is_finished());
        if open.len() > limit {
            // Lets those whose request has arrived claim their reprieve.
            tokio::task::yield_now().await;
            let oldest = open.iter().take(limit / 2).position(|(_, reprieve)| !reprieve.0.load(Ordering::Relaxed));
            match oldest.and_then(|oldest| open.remove(oldest)) {
                Some((task, _)) => task.abort(),
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
            continue;
        }
        match listener.next().await {
            Ok(stream) => {
                let reprieve = Reprieve::default();
                open.push_back((tokio::spawn(serve(stream, reprieve.clone())).abort_handle(), reprieve));
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
