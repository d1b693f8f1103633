//! A watch against a scripted server.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use futures::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::{
    Request, Response,
    body::{Bytes, Frame},
};
use kube::{Client, client::Body};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use super::{Event, TIMING, Timing, Watch};
use crate::{backoff::Backoff, crd::IPClaim};

/// A status code, the body's lines, and whether the body then ends or falls silent.
type Answer = (u16, Vec<Value>, bool);

/// The first `count` requests and events, in short.
async fn play(script: Vec<Answer>, count: usize) -> Vec<String> {
    play_at(u8::MAX, script, count).await
}

/// The same, where the server gives `latest` to a request for its version.
async fn play_at(latest: u8, script: Vec<Answer>, count: usize) -> Vec<String> {
    let ((sender, mut log), mut script) = (mpsc::unbounded_channel(), VecDeque::from(script));
    let note = move |text: String| sender.send(text).unwrap();
    let note_request = note.clone();
    let server = tower::service_fn(move |request: Request<Body>| {
        let parts = request.uri().query().unwrap().split('&');
        let place: String =
            parts.filter(|it| it.starts_with("resourceVersion=") || it.starts_with("continue")).collect();
        let (code, lines, ends) = if request.uri().query().unwrap().split('&').any(|it| it == "limit=1") {
            (200, vec![json!({"metadata": {"resourceVersion": latest.to_string()}})], true)
        } else {
            note_request(format!("GET {place}"));
            script.pop_front().unwrap_or((200, Vec::new(), false))
        };
        let frames = stream::iter(lines).map(|line| Ok::<_, Infallible>(Frame::data(Bytes::from(format!("{line}\n")))));
        let body = StreamBody::new(frames.chain(stream::pending().take(usize::from(!ends))));
        async move { Response::builder().status(code).body(body) }
    });
    let each = |event| {
        note(match event {
            Event::Listed(it) => format!("listed {:?}", it.into_parts(|name| name.name)),
            Event::Changed { name, object, .. } => format!("{name} is {object:?}"),
            Event::Unreadable(it) => format!("{} is unreadable", it.name),
            Event::Failed { is_installed } => format!("failed, installed: {is_installed}"),
            Event::Notices(it) => format!("notice: {}", it.gravest().unwrap_or_default()),
        });
    };
    let retry = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
    let timing = Timing { watch_seconds: 0, grace: Duration::from_secs(1), retry };
    let watch = Watch::<IPClaim> { timing, ..Watch::all(Client::new(server, "default")) };
    let notes = stream::poll_fn(|context| log.poll_recv(context)).take(count).collect();
    tokio::select! {
        () = watch.run(|claim| Some(claim.spec.address?.0.addr()), each) => unreachable!(),
        notes = timeout(Duration::from_secs(60), notes) => notes.unwrap(),
    }
}

fn claim(name: &str, version: u8, address: &str) -> Value {
    let managed = json!([{"time": "9999-12-31T23:59:59Z"}]);
    let metadata =
        json!({"namespace": "n", "name": name, "resourceVersion": version.to_string(), "managedFields": managed});
    json!({"metadata": metadata, "spec": {"address": address}})
}

fn page(items: &[Value], next: &str) -> Answer {
    (200, vec![json!({"metadata": {"resourceVersion": "5", "continue": next}, "items": items})], true)
}

fn line(change: &str, object: Value) -> Value {
    json!({"type": change, "object": object})
}

#[tokio::test]
async fn an_unreadable_object_is_named_once_and_is_not_taken_for_deleted() {
    let changes = vec![
        line("MODIFIED", claim("b", 6, "bad")),
        line("MODIFIED", claim("b", 7, "::2")),
        line("MODIFIED", claim("a", 8, "bad")),
        line("DELETED", claim("a", 9, "bad")),
    ];
    let script = vec![page(&[claim("a", 1, "::1")], "more"), page(&[claim("b", 2, "bad")], ""), (200, changes, true)];
    let notice = |name| {
        format!(
            "notice: cannot read the IPClaim n/{name} (spec.address: \"bad\" is neither an address nor a CIDR); \
             berth ignores its changes until it is corrected"
        )
    };
    let expected = [
        "GET ",
        "GET continue=more",
        "n/b is unreadable",
        r#"listed ({"a": ::1}, {"b"})"#,
        &notice("b"),
        "GET resourceVersion=5",
        "n/b is Some(::2)",
        "notice: ",
        "n/a is unreadable",
        &notice("a"),
        "n/a is None",
        "notice: ",
        "GET resourceVersion=9",
    ];
    assert_eq!(play(script, expected.len()).await, expected);
}

#[tokio::test]
async fn a_silent_connection_is_reported_and_replaced_within_45_seconds() {
    let bookmark = line("BOOKMARK", json!({"metadata": {"resourceVersion": "8"}}));
    let log = play(vec![page(&[], ""), (200, vec![bookmark], false), page(&[], "")], 8).await;
    assert!(log[3].contains("IPClaims was interrupted") && log[3].ends_with("does not answer"), "{log:?}");
    assert_eq!(log[4..], ["failed, installed: true", "GET ", "listed ({}, {})", "notice: "]);
    let Timing { watch_seconds, grace, mut retry } = TIMING;
    assert!(Duration::from_secs(watch_seconds.into()) + grace + retry.pause() < Duration::from_secs(45));
}

#[tokio::test]
async fn a_missing_kind_and_an_expired_version_cause_no_notice() {
    let status = |code| json!({"kind": "Status", "status": "Failure", "code": code});
    let expired = (200, vec![line("ERROR", status(410))], true);
    let log = play(vec![(404, vec![status(404)], true), page(&[], ""), expired, page(&[], "")], 8).await;
    let round = ["GET ", "listed ({}, {})", "GET resourceVersion=5"];
    assert_eq!(log, [&["GET ", "failed, installed: false"][..], &round, &round].concat());
}

#[tokio::test]
async fn a_server_that_ends_every_watch_at_once_is_asked_ever_less_often() {
    let script = [page(&[], "")].into_iter().chain(vec![(200, Vec::new(), true); 100]).collect();
    let start = Instant::now();
    assert_eq!(play(script, 9).await[2..], ["GET resourceVersion=5"; 7]);
    assert!(start.elapsed() >= Duration::from_millis((10 + 20 + 40 + 80 + 160) / 2));
}

#[tokio::test]
async fn a_watch_lists_again_after_an_outage_but_goes_on_after_a_throttle() {
    for (code, next) in [(503, "GET "), (429, "GET resourceVersion=5")] {
        let refusal = (code, vec![json!({"kind": "Status", "status": "Failure", "code": code})], true);
        assert_eq!(play(vec![page(&[], ""), refusal], 6).await[5], next);
    }
}

#[tokio::test]
async fn a_watch_lists_again_if_the_servers_version_has_gone_back_during_a_pause() {
    for (latest, next) in [(4, "GET "), (5, "GET resourceVersion=5")] {
        let cut = (200, Vec::new(), true);
        assert_eq!(play_at(latest, vec![page(&[], ""), cut.clone(), cut], 5).await[4], next);
    }
}

#[tokio::test]
async fn a_watch_that_is_cut_tries_again_without_a_pause() {
    // After a pause it would have asked for the server's version, and listed.
    let log = play_at(4, vec![page(&[], ""), (200, Vec::new(), true)], 4).await;
    assert_eq!(log[2..], ["GET resourceVersion=5"; 2]);
}

#[tokio::test]
async fn a_watch_goes_on_from_its_last_bookmark() {
    let bookmark = line("BOOKMARK", json!({"metadata": {"resourceVersion": "8"}}));
    assert_eq!(play(vec![page(&[], ""), (200, vec![bookmark], true)], 4).await[3], "GET resourceVersion=8");
}
