//! SIGKILL at every step of ADD and DEL.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Child;
use std::sync::mpsc::{self, Sender};
use std::{fs, thread};

use berth_tests::chaos::{assert_connected, wait_exactly};
use berth_tests::lab::{Agent, Call, Node, Pod, Reply};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// Each thread that has a part in ADD or DEL, with the system calls by which it speaks to the kernel, to the store or
/// to the other threads.
const STEPS: [(&str, &[libc::c_long]); 4] = [
    ("event-loop", &[libc::SYS_futex]),
    ("veth-add", &[libc::SYS_sendto, libc::SYS_sendmsg]),
    ("veth-delete", &[libc::SYS_sendto, libc::SYS_sendmsg]),
    ("store", &[libc::SYS_pwrite64, libc::SYS_fsync, libc::SYS_fdatasync]),
];
const MOST_STEPS: usize = 500;

type Threads = BTreeMap<Pid, &'static [libc::c_long]>;

fn working_threads(agent: &Agent) -> Threads {
    let mut threads = Threads::new();
    for (name, calls) in STEPS {
        let (all, before) = (fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().flatten(), threads.len());
        let named = all.filter(|it| fs::read_to_string(it.path().join("comm")).is_ok_and(|comm| comm.trim() == name));
        threads.extend(named.map(|it| (Pid::from_raw(it.file_name().to_str().unwrap().parse().unwrap()), calls)));
        assert!(threads.len() > before, "the agent has no thread named {name}");
    }
    threads
}

/// Kills the agent as one of the threads begins step number `step`, counted over them all.
fn trace(threads: &Threads, step: usize, agent: Pid, is_tracing: &Sender<()>) {
    let wait = || waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD));
    for thread in threads.keys() {
        ptrace::seize(*thread, Options::PTRACE_O_TRACESYSGOOD).expect("root may trace its own child");
        ptrace::interrupt(*thread).unwrap();
        wait().unwrap();
    }
    threads.keys().for_each(|thread| ptrace::syscall(*thread, None).unwrap());
    is_tracing.send(()).unwrap();
    let (mut steps, mut in_a_call) = (0, BTreeSet::new());
    while steps <= step {
        let stop = wait().unwrap();
        let thread = stop.pid().unwrap();
        // Each system call stops its thread twice.
        if matches!(stop, WaitStatus::PtraceSyscall(_)) && !in_a_call.remove(&thread) {
            in_a_call.insert(thread);
            let call = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap();
            steps += usize::from(threads[&thread].iter().any(|number| call.starts_with(&format!("{number} "))));
        }
        if steps <= step {
            ptrace::syscall(thread, None).unwrap();
        }
    }
    kill(agent, Signal::SIGKILL).unwrap();
    // The agent cannot be reaped before its traced threads have been.
    while wait().is_ok() {}
}

/// Makes the call, and kills the agent at that step of it.
fn kill_at(step: usize, agent: &mut Agent, call: &Call) -> Child {
    let (threads, pid) = (working_threads(agent), Pid::from_raw(agent.pid().cast_signed()));
    let (is_tracing, has_begun) = mpsc::channel();
    // On a thread of its own, whose waits then cannot reap the plugin.
    let plugin = thread::scope(|scope| {
        scope.spawn(move || trace(&threads, step, pid, &is_tracing));
        has_begun.recv().unwrap();
        call.spawn()
    });
    agent.wait_exit();
    plugin
}

/// A node whose block has one free address, so that a leak of it shows in the next ADD.
fn crowded_node() -> (Node, Agent, Pod) {
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.1.0/30", "fd00:244:1::/64"]).args(["--fast-path=off"]).start();
    let resident = node.add_pod();
    (node, agent, resident)
}

/// Runs `round` for one step after another, until it says that the agent had finished before the kill.
fn sweep(fewest: usize, round: impl FnMut(usize) -> bool) {
    let steps = (0..MOST_STEPS).position(round).expect("the call has an end");
    assert!(steps >= fewest, "only {steps} steps were seen");
}

#[test]
fn an_add_that_is_cut_short_at_any_step_succeeds_when_the_agent_is_back() {
    let (node, mut agent, resident) = crowded_node();
    let mut pod = Pod::new();
    sweep(20, |step| {
        let plugin = kill_at(step, &mut agent, &node.cni("ADD", &pod).set("waitSeconds", 120));
        let had_finished = agent.log().contains(&format!("added pod default/{} ", pod.name));
        agent.restart();
        pod.result = Reply::of(plugin).ok();
        wait_exactly(&node, &agent, [&resident, &pod]);
        assert_connected(&node, &pod);
        node.del_pod(&pod);
        pod.name = format!("after-step-{step}");
        had_finished
    });
}

#[test]
fn an_add_that_is_cut_short_at_any_step_and_gives_up_leaves_nothing() {
    let (node, mut agent, resident) = crowded_node();
    let pod = Pod::new();
    sweep(20, |step| {
        let reply = Reply::of(kill_at(step, &mut agent, &node.cni("ADD", &pod).set("waitSeconds", 0)));
        agent.restart();
        if reply.success {
            wait_exactly(&node, &agent, [&resident, &Pod { result: reply.ok(), ..pod.clone() }]);
            return true;
        }
        reply.error(11);
        wait_exactly(&node, &agent, [&resident]);
        false
    });
}

#[test]
fn a_del_that_is_cut_short_at_any_step_succeeds_and_takes_effect() {
    let (node, mut agent, resident) = crowded_node();
    sweep(3, |step| {
        let pod = node.add_pod();
        Reply::of(kill_at(step, &mut agent, &node.cni("DEL", &pod))).ok();
        let had_finished = agent.log().contains(&format!("removed pod default/{} ", pod.name));
        agent.restart();
        wait_exactly(&node, &agent, [&resident]);
        had_finished
    });
}

#[test]
fn a_del_that_overlaps_its_own_add_leaves_one_owner_per_address() {
    let node = Node::new();
    let mut agent = node.agent().blocks(&["10.244.1.0/28"]).start();
    let (mut live, mut sandboxes) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        let (mut pod, mut rival) = (Pod::new(), Pod::new());
        let plugins = [("ADD", &pod), ("DEL", &pod), ("ADD", &rival)].map(|(verb, pod)| node.cni(verb, pod).spawn());
        let [add, del, rivals] = plugins.map(Reply::of);
        del.ok();
        (pod.result, rival.result) = (add.json, rivals.ok());
        live.extend([rival].into_iter().chain(pod.succeeds("ip link show eth0").then(|| pod.clone())));
        sandboxes.push(pod);
    }
    wait_exactly(&node, &agent, &live);
    agent.kill();
    agent.restart();
    wait_exactly(&node, &agent, &live);
}
