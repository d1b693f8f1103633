//! SIGKILL at every step of ADD and DEL.

use std::fs;
use std::process::Child;

use berth_tests::chaos::{assert_connected, wait_exactly};
use berth_tests::lab::{Agent, Call, Node, Pod, Reply};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// The system calls by which the agent speaks to the kernel, to its store and to its other threads.
const STEPS: [libc::c_long; 6] =
    [libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_pwrite64, libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_futex];
const MOST_STEPS: usize = 500;

fn owner_thread(agent: &Agent) -> Pid {
    let mut threads = fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().flatten();
    let owner = threads.find(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"owner\n"));
    Pid::from_raw(owner.expect("a thread owns the node's state").file_name().to_str().unwrap().parse().unwrap())
}

/// Makes the call, and kills the agent as it begins its step number `step`. Timing plays no part.
fn kill_at(step: usize, agent: &mut Agent, call: &Call) -> Child {
    let owner = owner_thread(agent);
    let wait = || waitpid(owner, Some(WaitPidFlag::__WALL)).unwrap();
    ptrace::seize(owner, Options::PTRACE_O_TRACESYSGOOD).expect("root may trace its own child");
    ptrace::interrupt(owner).unwrap();
    wait();
    let plugin = call.spawn();
    // Each system call stops the thread twice.
    let mut stops = 0;
    while stops <= 2 * step {
        ptrace::syscall(owner, None).unwrap();
        let stop = wait();
        let call = fs::read_to_string(format!("/proc/{owner}/syscall")).unwrap();
        let is_step = STEPS.iter().any(|number| call.starts_with(&format!("{number} ")));
        stops += usize::from(matches!(stop, WaitStatus::PtraceSyscall(_)) && is_step);
    }
    agent.signal(Signal::SIGKILL);
    wait();
    agent.kill();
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
