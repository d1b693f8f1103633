//! Asks the agent, over its socket.

use std::{
    fs::OpenOptions,
    io::{self, BufRead, BufReader, IoSlice, Write},
    os::{
        fd::AsRawFd,
        unix::{fs::OpenOptionsExt, net::UnixStream},
    },
    path::Path,
    time::Duration,
};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::de::DeserializeOwned;

use crate::model::wire::{Failure, Request, Response};

/// Why there is no answer.
#[derive(Debug, thiserror::Error)]
pub enum Silence {
    #[error("{0}")]
    Away(io::Error),
    /// The agent may have acted on the request.
    #[error("it did not answer: {0}")]
    Lost(io::Error),
}

pub fn ask<T: DeserializeOwned>(
    socket: &Path,
    request: &Request,
    patience: Duration,
) -> Result<Result<T, Failure>, Silence> {
    let mut stream = UnixStream::connect(socket).map_err(Silence::Away)?;
    let mut exchange = || -> io::Result<Response<T>> {
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        let sent =
            if let Request::Add(add) = request { pass_namespace(&stream, &line, &add.sandbox.netns)? } else { 0 };
        stream.write_all(&line[sent..])?;
        line.clear();
        BufReader::new(&stream).read_until(b'\n', &mut line)?;
        if line.last() != Some(&b'\n') {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_slice(&line)?)
    };
    Ok(match exchange().map_err(Silence::Lost)? {
        Response::Ok(answer) => Ok(answer),
        Response::Error(failure) => Err(failure),
    })
}

/// Sends the start of `line` with the open namespace, and returns how many bytes went. If the path does not open,
/// it sends nothing, and the agent says what is wrong with the path.
fn pass_namespace(stream: &UnixStream, line: &[u8], path: &str) -> io::Result<usize> {
    // O_PATH, because opening a device or a pipe for real could block or have effects.
    let Ok(handle) = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path) else { return Ok(0) };
    let rights = [ControlMessage::ScmRights(&[handle.as_raw_fd()])];
    Ok(sendmsg::<()>(stream.as_raw_fd(), &[IoSlice::new(line)], &rights, MsgFlags::MSG_NOSIGNAL, None)?)
}
