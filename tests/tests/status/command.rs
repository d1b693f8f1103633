//! `berth status`, and completions.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{ptr, thread};

use berth_tests::lab::{Node, Run, Scratch, binary, spawn_tied, wait_for};
use serde_json::{Value, json};

use crate::support::{CROWD, FAULTY, HOSTILE, add_named, crowded};

fn status(socket: &Path, args: &str) -> Command {
    let mut command = Command::new(binary("berth"));
    command.arg("status").arg("--socket").arg(socket).args(args.split_whitespace());
    command.env("TERM", "xterm").env_remove("NO_COLOR");
    command
}

fn document(socket: &Path, args: &str) -> Value {
    serde_json::from_str(&status(socket, args).args(["-o", "json"]).run()).unwrap()
}

fn pods(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|it| it["pod"].as_str().unwrap_or_default()).collect()
}

fn on_terminal(mut command: Command, rows: u16, columns: u16) -> String {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: the pointers are valid or null, and on success both descriptors are new.
    let (mut ours, theirs) = unsafe {
        assert_eq!(libc::openpty(&raw mut ours, &raw mut theirs, ptr::null_mut(), ptr::null(), &raw const size), 0);
        (File::from_raw_fd(ours), OwnedFd::from_raw_fd(theirs))
    };
    assert!(command.stdout(theirs.try_clone().unwrap()).status().unwrap().success());
    // Other tests' children may have inherited the terminal, so it has no end of file to wait for.
    File::from(theirs).write_all(b"\0").unwrap();
    let mut text = Vec::new();
    BufReader::new(&mut ours).read_until(0, &mut text).unwrap();
    String::from_utf8(text).unwrap().replace(['\r', '\0'], "")
}

#[test]
fn filters_select_the_same_pods_in_the_table_and_in_json() {
    let node = Node::new();
    let agent = node.agent().args(["--fast-path=off"]).start();
    let [web, db, other] = ["shop/web", "shop/db", "shopping/web"];
    let _pods =
        [web, db, other].map(|it| it.split_once('/').map(|(namespace, name)| add_named(&node, namespace, name)));
    assert!(status(&node.socket(), "").run().starts_with("Healthy: 3 pods on "));
    node.sh("ip route add blackhole 10.244.1.18");
    agent.wait_condition("Programmed", "False", "KernelRefused");
    wait_for("the same document", || document(&node.socket(), "") == agent.status().0);

    for (args, expected) in [
        ("-n shop", &[db, web][..]),
        ("WEB", &[web, other]),
        ("-n shop web", &[web]),
        ("--faulty", &[db]),
        ("10.244.1.19", &[other]),
        ("FD00:244:1:0::101", &[web]),
        ("10.244.1.18/31", &[db, other]),
        ("10.244.1.1", &[]),
        ("--all", &[db, web, other]),
    ] {
        let json = document(&node.socket(), args);
        let mut listed = pods(&json["attachments"]);
        listed.sort_unstable();
        let table = status(&node.socket(), args).run();
        let rows = table.lines().filter(|line| line.starts_with("shop")).flat_map(|line| line.split(' ').next());
        assert_eq!((&listed[..], &rows.collect::<Vec<_>>()[..]), (expected, expected), "{args}\n{table}");
        assert_eq!(table.contains("No pod of 3 matches."), expected.is_empty(), "{table}");
        assert!(
            table.starts_with("Not Programmed: 3 pods (1 faulty)"),
            "a filter hides no fault of the node:\n{table}"
        );
    }
    assert!(pods(&document(&node.socket(), "-n shop")["events"]).contains(&db));
    assert_eq!(document(&node.socket(), "-n shopping")["events"], json!([]));
}

#[test]
fn two_thousand_pods_fit_one_screen_with_the_faulty_one_first_and_colour_only_on_a_terminal() {
    let node = Node::new();
    let agent = node.agent().start();
    let _pod = node.add_pod();
    let mut crowd = crowded(&agent);
    crowd["attachments"][0]["pod"] = format!("a/\x1b[2J\x07\n{HOSTILE}").into();
    crowd["later"] = "a field of a later release".into();
    let socket = node.dir.join("crowd.sock");
    let (listener, answer) = (UnixListener::bind(&socket).unwrap(), format!("{}\n", json!({"ok": crowd})));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            BufReader::new(&stream).read_line(&mut String::new()).unwrap();
            (&stream).write_all(answer.as_bytes()).unwrap();
        }
    });

    let fits = |screen: &str, rows: usize, columns: usize| {
        assert_eq!(screen.lines().count(), rows - 1, "{screen}");
        assert!(screen.lines().all(|line| line.chars().count() <= columns), "{screen}");
        assert!(!screen.contains(['\x1b', '\x07', '\u{202e}']), "{screen:?}");
        let first = screen.lines().skip_while(|line| !line.starts_with("POD")).nth(1).unwrap();
        assert!(first.starts_with(FAULTY) && screen.contains("(KernelRefused): no route"), "{screen}");
    };
    let screen = status(&socket, "").run();
    println!("{screen}");
    fits(&screen, 24, 100);
    let mut plain = status(&socket, "");
    plain.env("NO_COLOR", "1");
    fits(&on_terminal(plain, 30, 80), 30, 80);
    let coloured = on_terminal(status(&socket, ""), 24, 80);
    assert!(coloured.contains("\x1b[32mTrue\x1b[0m") && !coloured.contains("\x1b[2J"), "{coloured:?}");

    assert_eq!(status(&socket, "--all").run().lines().filter(|line| line.contains(" eth0 ")).count(), CROWD);
    let filtered = document(&socket, "-n team-3");
    assert_eq!((pods(&filtered["attachments"]).len(), &filtered["later"]), (CROWD / 10, &crowd["later"]));
}

#[test]
fn watch_prints_each_change_and_outlasts_the_agent() {
    let node = Node::new();
    let mut agent = node.agent().args(["--fast-path=off"]).start();
    let read = |name: &str| fs::read_to_string(node.dir.join(name)).unwrap();
    let watchers = ["json", "table"].map(|output| {
        let mut command = status(&node.socket(), &format!("--watch --interval 1 -o {output}"));
        command.stdout(File::create(node.dir.join(output)).unwrap());
        command.stderr(File::create(node.dir.join(format!("{output}.errors"))).unwrap());
        spawn_tied(command)
    });
    wait_for("the first screens", || read("json").ends_with('\n') && read("table").contains("0 pods"));
    agent.kill();
    wait_for("word that the agent is away", || read("json.errors").contains("cannot ask the agent"));
    agent.restart();
    let _pod = add_named(&node, "shop", "web");
    wait_for("the new pod", || {
        ["json", "table"].map(read).iter().all(|it| it.contains("shop/web") && it.ends_with('\n'))
    });
    for mut watcher in watchers {
        watcher.kill().unwrap();
        watcher.wait().unwrap();
    }
    let documents: Vec<Value> = read("json").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(documents.windows(2).all(|pair| pair[0] != pair[1]) && !read("table").contains('\x1b'));
}

#[test]
fn bash_completes_commands_and_flags_and_the_other_shells_get_a_script() {
    let script = |shell| Command::new(binary("berth")).args(["completions", shell]).run();
    let folder = Scratch::new();
    fs::write(folder.join("berth"), script("bash")).unwrap();
    let complete = |words: &str| {
        let call =
            r#". ./berth; COMP_WORDS=(berth "$@"); COMP_CWORD=$#; _berth berth "${@: -1}" ""; echo "${COMPREPLY[@]}""#;
        Command::new("bash").current_dir(&*folder).args(["-c", call, "bash"]).args(words.split(' ')).run()
    };
    assert_eq!([complete("stat"), complete("status --fau")], ["status\n", "--faulty\n"]);
    assert!(["zsh", "fish"].map(script).iter().all(|script| script.contains("faulty")));

    let mut unread = Command::new(binary("berth"));
    let mut unread = unread.args(["completions", "zsh"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(unread.stdout.take());
    let mut errors = String::new();
    unread.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
    assert!(unread.wait().unwrap().success(), "a closed pipe is no error: {errors}");
}
