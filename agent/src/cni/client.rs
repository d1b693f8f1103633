//! Asks the agent, over its socket.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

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
        stream.write_all(&line)?;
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
