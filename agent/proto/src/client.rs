//! Asks the agent, over its socket.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use serde::de::DeserializeOwned;

use crate::wire::{Failure, Request, Response};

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
    timeout: Duration,
) -> Result<Result<T, Failure>, Silence> {
    ask_with(socket, request, timeout, |_, _| Ok(0))
}

/// As [`ask`]. `start` may send the first bytes of the request's line itself, and returns how many it sent.
pub fn ask_with<T: DeserializeOwned>(
    socket: &Path,
    request: &Request,
    timeout: Duration,
    start: impl FnOnce(&UnixStream, &[u8]) -> io::Result<usize>,
) -> Result<Result<T, Failure>, Silence> {
    let mut stream = UnixStream::connect(socket).map_err(Silence::Away)?;
    let exchange = || -> io::Result<Response<T>> {
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        let sent = start(&stream, &line)?;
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
