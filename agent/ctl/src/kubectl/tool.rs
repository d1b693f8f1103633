//! Runs `kubectl`, which knows every way to log in to a cluster. No shell is involved at either end.

use std::{
    ffi::{OsStr, OsString},
    io::{IsTerminal, stdin, stdout},
    path::PathBuf,
    process::{Command, Output, Stdio},
    sync::{Mutex, OnceLock, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::names::{AGENT, NAMESPACE, agent_namespace, parse_namespace};
use berth_proto::clip;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::objects::{Agent, each};
use crate::table::harmless;

pub const MISSING: &str = "cannot run kubectl; it must be on PATH";
const TIMEOUT: Duration = Duration::from_secs(90);
/// How many nodes are asked at once.
const CONCURRENCY: usize = 8;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Kubectl {
    /// The kubeconfig's context to use.
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,

    /// The kubeconfig to use.
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The namespace to use when a pod is given as POD rather than NAMESPACE/POD.
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,

    /// The namespace of berth's pods. The default is the one in the ClusterRoleBinding `berth`, or else kube-system.
    #[arg(long, global = true, env = "BERTH_AGENT_NAMESPACE", value_name = "NAME", value_parser = parse_namespace)]
    agent_namespace: Option<String>,

    #[arg(skip)]
    found_namespace: OnceLock<String>,

    /// The answer to `/apis`.
    #[arg(skip)]
    api_groups: OnceLock<Option<Value>>,

    /// The label selector that finds the agents' pods.
    #[arg(long, global = true, env = "BERTH_AGENT_SELECTOR", value_name = "SELECTOR")]
    #[arg(default_value = "app.kubernetes.io/name in (berth,berth-masquerade)")]
    pub agent_selector: String,
}

impl Kubectl {
    pub fn agent_namespace(&self) -> &str {
        // Agents that only masquerade have no binding, and a user may lack the right to read it.
        let find = || {
            let binding = self.get(&["clusterrolebindings.rbac.authorization.k8s.io", AGENT]).unwrap_or_default();
            agent_namespace(&binding).unwrap_or(NAMESPACE).to_owned()
        };
        self.agent_namespace.as_ref().unwrap_or_else(|| self.found_namespace.get_or_init(find))
    }

    fn command(&self) -> Command {
        let mut command = Command::new("kubectl");
        command.args(self.context.iter().map(|context| format!("--context={context}")));
        command
            .args(self.kubeconfig.iter().map(|file| OsString::from_iter(["--kubeconfig=".as_ref(), file.as_os_str()])));
        command
    }

    pub fn text(&self, arguments: &[&str]) -> Result<String> {
        let output = run_with_timeout(self.command().args(arguments))?;
        ensure!(output.status.success(), error_message(&output));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub fn get<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<T> {
        let text = self.text(&[&["get", "--output=json"], arguments].concat())?;
        serde_json::from_str(&text).context("cannot understand kubectl's answer")
    }

    pub fn get_if_exists<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<Option<T>> {
        let text = self.text(&[&["get", "--output=json", "--ignore-not-found"], arguments].concat())?;
        (!text.is_empty())
            .then(|| serde_json::from_str(&text))
            .transpose()
            .context("cannot understand kubectl's answer")
    }

    /// The first argument is the kind. One that is written as `PLURAL.GROUP` may be missing, and its list is then empty.
    pub fn list<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Vec<T>,
        }
        match self.get::<List<T>>(arguments) {
            Err(_) if self.is_served(arguments[0]) == Some(false) => Ok(Vec::new()),
            list => Ok(list.with_context(|| format!("cannot list {}", arguments[0]))?.items),
        }
    }

    /// Whether the API server has `PLURAL.GROUP` in any version. None if it cannot be asked.
    fn is_served(&self, kind: &str) -> Option<bool> {
        let (plural, group) = kind.split_once('.')?;
        let read = |path: &str| serde_json::from_str::<Value>(&self.text(&["get", "--raw", path]).ok()?).ok();
        let groups = self.api_groups.get_or_init(|| read("/apis")).as_ref()?;
        for version in each(&groups["groups"]).filter(|it| it["name"] == group).flat_map(|it| each(&it["versions"])) {
            let kinds = read(&format!("/apis/{}", version["groupVersion"].as_str()?))?;
            if each(&kinds["resources"]).any(|it| it["name"] == plural) {
                return Some(true);
            }
        }
        Some(false)
    }

    fn exec(&self, agent: &Agent, flags: &[&str], arguments: &[impl AsRef<OsStr>]) -> Result<Command> {
        let pod = agent.running().map_err(|(cause, cure)| anyhow!("{cause}; {cure}"))?;
        let mut command = self.command();
        command.args([
            "exec",
            "--namespace",
            &pod.metadata.namespace,
            "--container",
            pod.container(),
            &pod.metadata.name,
        ]);
        command.args(flags).args(["--", "berth"]).args(arguments);
        Ok(command)
    }

    /// `berth` in the agent's container, on this terminal if there is one.
    pub fn attached(&self, agent: &Agent, arguments: &[OsString]) -> Result<Command> {
        let has_terminal = stdin().is_terminal() && stdout().is_terminal();
        let is_plain = std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty());
        self.exec(agent, if has_terminal && !is_plain { &["--stdin", "--tty"] } else { &[] }, arguments)
    }

    /// What `berth` prints in the agent's container. The doctor prints its report and then fails, which is no error here.
    pub fn ask(&self, agent: &Agent, arguments: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        let output = run_with_timeout(&mut self.exec(agent, &[], arguments)?)?;
        ensure!(!output.stdout.is_empty(), error_message(&output));
        Ok(output.stdout)
    }
}

/// What kubectl or the command in the pod said last, to show to the user.
fn error_message(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    let last = text.lines().rfind(|line| !line.is_empty() && !line.starts_with("command terminated"));
    last.map_or_else(
        || format!("kubectl gave no answer ({})", output.status),
        |it| harmless(clip(it.trim_start_matches("error: "), 1000)),
    )
}

/// `kubectl exec` has no time limit of its own, and waits for long on a node that has gone.
fn run_with_timeout(command: &mut Command) -> Result<Output> {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().context(MISSING)?;
    let (id, (sender, receiver)) = (Pid::from_raw(child.id().cast_signed()), mpsc::channel());
    thread::spawn(move || sender.send(child.wait_with_output()));
    let output = receiver.recv_timeout(TIMEOUT).inspect_err(|_| _ = kill(id, Signal::SIGKILL));
    Ok(output.map_err(|_| anyhow!("kubectl gave no answer in {TIMEOUT:?}"))??)
}

/// Does `work` for each agent or other pod, a few at a time, and keeps their order.
pub fn for_each<A: Sync, T: Send>(agents: &[A], work: impl Fn(&A) -> T + Sync) -> Vec<T> {
    let (queue, (sender, receiver)) = (Mutex::new(agents.iter().enumerate()), mpsc::channel());
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..CONCURRENCY.min(agents.len()) {
            scope.spawn(|| std::iter::from_fn(next).for_each(|(place, agent)| _ = sender.send((place, work(agent)))));
        }
    });
    let mut results: Vec<_> = receiver.try_iter().collect();
    results.sort_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn many_nodes_are_asked_a_few_at_a_time_and_answer_in_order() {
        let agents: Vec<_> = (0..100).map(|number| Agent { node: number.to_string(), pod: None }).collect();
        let busy = AtomicUsize::new(0);
        let answers = for_each(&agents, |agent| {
            assert!(busy.fetch_add(1, SeqCst) < CONCURRENCY);
            thread::yield_now();
            busy.fetch_sub(1, SeqCst);
            agent.node.clone()
        });
        assert!(answers.iter().eq(agents.iter().map(|agent| &agent.node)));
    }
}
