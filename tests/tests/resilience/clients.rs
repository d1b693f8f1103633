//! Clients that are stuck, say too much or name a wrong namespace.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use berth_tests::chaos::{descriptors, wait_exactly};
use berth_tests::lab::{Node, PATIENCE, Pod, wait_for};
use nix::sys::stat::Mode;
use serde_json::Value;

/// Sends bytes to the agent's socket, and returns its answer.
pub fn ask(node: &Node, request: &[u8]) -> Value {
    let mut stream = UnixStream::connect(node.socket()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // The agent may answer and hang up before the end.
    _ = stream.write_all(request);
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).unwrap();
    serde_json::from_str(&line).unwrap()
}

fn connect(node: &Node) -> TcpStream {
    let stream = node.enter(|| TcpStream::connect("127.0.0.1:9742")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// What the agent sends before it hangs up.
fn rest(mut stream: impl Read) -> String {
    let mut text = Vec::new();
    let ending = stream.read_to_end(&mut text).map_err(|error| error.kind());
    assert_ne!(ending, Err(ErrorKind::WouldBlock), "the agent kept the connection");
    String::from_utf8_lossy(&text).into_owned()
}

#[test]
fn stuck_clients_hold_up_nobody_and_are_bounded_and_dropped() {
    const STUCK: [usize; 2] = [600, 150];
    let node = Node::new();
    let agent = node.agent().start();
    // The first ADD opens what later ones use.
    let _first = node.add_pod();
    let (idle, pod) = (descriptors(&agent), Pod::new());
    let mut on_socket: Vec<_> = (0..STUCK[0]).map(|_| UnixStream::connect(node.socket()).unwrap()).collect();
    let mut on_port: Vec<_> = (0..STUCK[1]).map(|_| connect(&node)).collect();
    // Half say nothing and half stop midway. Some have been evicted already.
    on_socket.iter_mut().step_by(2).for_each(|stream| _ = stream.write_all(b"{\"op\":"));
    on_port.iter_mut().step_by(2).for_each(|stream| _ = stream.write_all(b"GET /status HTTP/1.1\r\nHo"));

    node.cni("ADD", &pod).set("waitSeconds", 0).run().ok();
    assert_eq!(agent.get("/readyz").unwrap().0, 200);
    assert!(descriptors(&agent) < idle + STUCK[0], "connections are not bounded");
    for stream in on_socket {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        rest(stream);
    }
    on_port.into_iter().for_each(|stream| drop(rest(stream)));
    wait_for("the descriptors to be closed", || descriptors(&agent) <= idle);
}

#[test]
fn oversize_and_senseless_requests_are_refused() {
    let node = Node::new();
    let agent = node.agent().start();
    let nested = format!("{{\"op\":\"ready\",\"x\":{}\n", "[".repeat(100_000));
    for (request, cause) in
        [(&vec![b' '; 8 << 20][..], "1 MiB"), (b"\xff\0\n", "understand"), (nested.as_bytes(), "understand")]
    {
        let answer = ask(&node, request);
        assert!(answer["error"]["code"] == 6 && answer.to_string().contains(cause), "{answer}");
    }
    for request in [format!("GET /status HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(1 << 20)), "\0\r\n\r\n".into()] {
        let mut stream = connect(&node);
        _ = stream.write_all(request.as_bytes());
        let answer = rest(stream);
        assert!(answer.is_empty() || answer.starts_with("HTTP/1.1 4"), "{answer}");
    }
    wait_exactly(&node, &agent, [&node.add_pod()]);
}

#[test]
fn the_socket_and_the_store_are_for_root_alone() {
    let node = Node::new();
    let _agent = node.agent().start();
    for path in [node.socket(), node.state_dir()] {
        let file = path.metadata().unwrap();
        assert_eq!((file.uid(), file.mode() & 0o077), (0, 0), "{}", path.display());
    }
}

#[test]
fn a_path_that_is_the_nodes_own_namespace_or_none_is_refused() {
    let node = Node::new();
    let agent = node.agent().start();
    let [link, pipe, missing] = ["link", "pipe", "missing"].map(|name| node.dir.join(name));
    symlink(node.path(), &link).unwrap();
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let of_agent = |kind| PathBuf::from(format!("/proc/{}/ns/{kind}", agent.pid()));
    let pod = Pod { ifname: "eth7".into(), ..Pod::new() };
    for (path, cause) in [
        (node.path(), "own"),
        (link, "own"),
        (of_agent("net"), "own"),
        (of_agent("uts"), "not a network namespace"),
        (pipe, "not a network namespace"),
        (node.config(), "not a network namespace"),
        (node.state_dir(), "not a network namespace"),
        (missing, "missing"),
        ("relative".into(), "absolute"),
    ] {
        let message = node.cni("ADD", &pod).env("CNI_NETNS", path.to_str().unwrap()).run().error(4);
        assert!(message.contains(cause), "{}: {message}", path.display());
    }
    assert!(!node.succeeds("ip link show eth7"));
    wait_exactly(&node, &agent, []);
}
