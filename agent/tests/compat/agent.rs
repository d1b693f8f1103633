use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
    sync::Arc,
    time::Duration,
};

use berth::{
    cli::location::Location,
    cni::{client, install::Installer},
    model::{
        condition::{PROGRAMMED, State},
        status::{Drift, Report, Status},
        wire::{Add, Request},
    },
    node::{Board, Part},
    status::{Source, metrics_router, router, serve},
};
use clap::Parser;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc::unbounded_channel,
};

use crate::samples::attachment;

#[test]
fn the_board_shows_and_reports_any_reason() {
    let (sender, mut reports) = unbounded_channel();
    let board = Board::new(Some(sender));
    assert!(matches!(reports.try_recv(), Ok(Report::Node(it)) if it.0[0].reason == "Starting"));

    board.set_part(Part::Rules, State::no("MyOwn", "a test"));
    let Status { conditions, events, .. } = board.status();
    let programmed = conditions.get(PROGRAMMED).unwrap();
    assert_eq!((programmed.reason.as_str(), programmed.message.as_str()), ("MyOwn", "a test"));
    assert_eq!((events[0].reason.as_str(), events[0].message.as_str()), ("MyOwn", "Programmed is False: a test"));
    assert!(matches!(reports.try_recv(), Ok(Report::Warning { reason: "MyOwn", .. })));
    assert!(matches!(reports.try_recv(), Ok(Report::Node(it)) if it == conditions));

    board.repaired(None, &Drift { kind: "route", what: "a route".into() });
    assert!(matches!(reports.try_recv(), Ok(Report::Warning { reason: "Repaired", .. })));
    drop(board);
    assert!(reports.blocking_recv().is_none());
}

#[test]
fn each_source_replaces_its_own_notices_alone() {
    let board = Board::new(None);
    board.set_notices("b", vec!["second".into()]);
    board.set_notices("a", vec!["stale".into()]);
    board.set_notices("a", vec!["first".into()]);
    assert_eq!(board.status().notices, ["first", "second"]);
}

#[test]
fn the_routers_serve_an_old_source() {
    let board = Board::new(None);
    board.edit(|status| status.node = "node7".into());
    let source: Arc<dyn Source> = Arc::new(board);
    let get = async |router, path| {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        client.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).await.unwrap();
        tokio::spawn(serve(router, listener.accept().await.unwrap().0));
        let mut answer = String::new();
        client.read_to_string(&mut answer).await.unwrap();
        answer
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        assert!(get(router(source.clone()), "/status").await.contains(r#""node":"node7""#));
        assert!(get(router(source.clone()), "/readyz").await.contains("rules: not loaded yet"));
        assert!(get(metrics_router(source), "/status").await.contains("only /metrics"));
    });
}

#[test]
fn old_requests_reach_the_agents_socket() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        location: Location,
    }
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("agent.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    let echo = std::thread::spawn(move || {
        for stream in listener.incoming().take(2) {
            let (mut stream, mut line) = (stream.unwrap(), String::new());
            BufReader::new(&stream).read_line(&mut line).unwrap();
            writeln!(stream, r#"{{"ok":{}}}"#, line.trim()).unwrap();
        }
    });
    let web = attachment("web", "10.0.0.50");
    let gc = Request::Gc { valid: vec![web.key.clone()] };
    let location = Flags::parse_from(["x", "--socket", socket.to_str().unwrap()]).location;
    assert_eq!(location.ask::<Request>(&gc).unwrap(), gc);

    let add = Request::Add(Add { key: web.key, sandbox: web.sandbox, requested: web.addresses, names_claims: true });
    let heard: Value = client::ask(&socket, &add, Duration::from_secs(10)).unwrap().unwrap();
    assert_eq!(heard["namesClaims"], json!(true));
    assert_eq!(serde_json::from_value::<Request>(heard).unwrap(), add);
    echo.join().unwrap();
}

#[test]
fn the_installer_names_a_network_that_comes_first() {
    let folder = tempfile::tempdir().unwrap();
    let installer = Installer::new(None, Some(folder.path().into()), "/run/berth/agent.sock".into());
    assert_eq!(installer.rival(), None);
    let other = json!({"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "bridge"}]});
    fs::write(folder.path().join("00-other.conflist"), other.to_string()).unwrap();
    assert!(installer.rival().unwrap().contains("00-other.conflist"));
}
