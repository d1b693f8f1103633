//! The agent's socket, for the plugin and the CLI.

use std::{
    fs::{self, DirBuilder, Permissions},
    io::{self, IoSliceMut},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    },
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_proto::wire::{Code, Failure, MAX_REQUEST, Request, Response};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::{UnixListener, UnixStream},
    time::timeout,
};

use crate::{attachments::messages::Answer, start::NodeHandle};

/// How long a client may take to send its request, and to take the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn bind(path: &Path) -> Result<UnixListener> {
    let bind = || -> Result<UnixListener> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(Path::new("/")))?;
        if let Ok(old) = fs::symlink_metadata(path) {
            ensure!(old.file_type().is_socket(), "a file that is not a socket is at that path");
            ensure!(std::os::unix::net::UnixStream::connect(path).is_err(), "another berth agent is listening there");
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}

/// Answers one request. `heard` is called once it has arrived, when the client can no longer be stuck.
pub async fn serve(node: NodeHandle, mut stream: UnixStream, heard: impl FnOnce()) {
    let request = timeout(CLIENT_TIMEOUT, read(&mut stream)).await;
    let request = request.unwrap_or_else(|_| Err(Code::TRY_LATER.because("the request took too long to arrive")));
    heard();
    let answer = match request {
        Ok((Request::Status, _)) => encode_aside(move || node.status.status()).await,
        Ok((Request::Details, _)) => encode_aside(move || node.status.details()).await,
        Ok((Request::Explain(question), _)) => {
            serde_json::to_vec(&Response::from(crate::diagnose::explain::answer(node.status.clone(), question).await))
        }
        Ok((Request::SyncHistory(about), _)) => {
            encode_aside(move || node.history.iter().for_each(|it| it.sync(Some(about), CLIENT_TIMEOUT))).await
        }
        Ok((request, namespace)) => serde_json::to_vec(&Response::from(ask_and_count(&node, request, namespace).await)),
        Err(failure) => serde_json::to_vec(&Response::<()>::Error(failure)),
    };
    if let Ok(mut answer) = answer {
        answer.push(b'\n');
        _ = timeout(CLIENT_TIMEOUT, stream.write_all(&answer)).await;
    }
}

/// With thousands of pods the status takes long enough to hold up an ADD, so it is made on another thread.
async fn encode_aside<T: Serialize>(make: impl FnOnce() -> T + Send + 'static) -> serde_json::Result<Vec<u8>> {
    let encode = move || serde_json::to_vec(&Response::Ok(make()));
    tokio::task::spawn_blocking(encode).await.unwrap_or_else(|error| Err(serde::ser::Error::custom(error)))
}

async fn ask_and_count(node: &NodeHandle, request: Request, namespace: Option<OwnedFd>) -> Answer {
    let (is_add, is_del) = (matches!(request, Request::Add(_)), matches!(request, Request::Del { .. }));
    let started = Instant::now();
    let answer = node.ask(request, namespace).await;
    if is_add || is_del {
        let (took, error) = (started.elapsed(), answer.as_ref().err().map(|failure| failure.code));
        node.status.count(|tally| if is_add { &mut tally.adds } else { &mut tally.dels }.count(took, error));
    }
    answer
}

async fn read(stream: &mut UnixStream) -> Result<(Request, Option<OwnedFd>), Failure> {
    // The file's mode says the same, but only from a moment after it was made.
    let caller = stream.peer_cred().map_err(|error| Code::IO.because(error.to_string()))?.uid();
    if caller != 0 && caller != nix::unistd::geteuid().as_raw() {
        return Err(Code::ENVIRONMENT.because("only root may use the agent's socket"));
    }
    let unreadable = |error: io::Error| Code::IO.because(error.to_string());
    let (start, namespace) = stream.async_io(Interest::READABLE, || receive(stream)).await.map_err(unreadable)?;
    let mut line = Vec::new();
    let mut reader = BufReader::with_capacity(2048, start.as_slice().chain(stream).take(MAX_REQUEST as u64 + 1));
    reader.read_until(b'\n', &mut line).await.map_err(unreadable)?;
    if line.len() > MAX_REQUEST {
        return Err(Code::DECODING.because("the request is over the limit of 1 MiB"));
    }
    serde_json::from_slice(&line).map(|request| (request, namespace)).map_err(|error| {
        Code::DECODING
            .because(format!("the agent cannot understand the request: {}", berth_proto::clip(&error.to_string(), 200)))
    })
}

/// The first bytes of a request, and the descriptor that came with them.
fn receive(stream: &UnixStream) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    // Room for as many as the kernel lets one message carry, so that none stays open unseen.
    let (mut bytes, mut control) = (vec![0; 2048], nix::cmsg_space!([RawFd; 253]));
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let mut passed = Vec::new();
    for part in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(descriptors) = part {
            // SAFETY: the kernel has just opened these for this process, and nothing else knows of them.
            passed.extend(descriptors.into_iter().map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }));
        }
    }
    let len = message.bytes;
    bytes.truncate(len);
    Ok((bytes, passed.pop()))
}
