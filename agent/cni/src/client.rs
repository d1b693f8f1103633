//! Asks the agent, over its socket.

use std::{
    fs::OpenOptions,
    io::{self, IoSlice},
    os::{
        fd::AsRawFd,
        unix::{fs::OpenOptionsExt, net::UnixStream},
    },
    path::Path,
    time::Duration,
};

use berth_proto::{
    client::{Silence, ask_with},
    wire::{Failure, Request},
};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::de::DeserializeOwned;

/// An ADD carries its open namespace.
pub fn ask<T: DeserializeOwned>(
    socket: &Path,
    request: &Request,
    timeout: Duration,
) -> Result<Result<T, Failure>, Silence> {
    ask_with(socket, request, timeout, |stream, line| match request {
        Request::Add(add) => pass_namespace(stream, line, &add.sandbox.netns),
        _ => Ok(0),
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
