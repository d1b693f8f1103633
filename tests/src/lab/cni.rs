//! Calling CNI plugins as a runtime does.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::{Value, json};

use super::process::start_with_input;
use super::{Netns, Node, Pod, binary};

/// Where Debian's containernetworking-plugins live.
const PLUGIN_DIR: &str = "/usr/lib/cni";

/// One call of a plugin: by default `berth-cni`, in CNI 1.0.0, or 1.1.0 for the verbs that need it.
#[derive(Clone)]
#[must_use]
pub struct Call {
    netns: Netns,
    program: Option<PathBuf>,
    config: Value,
    env: BTreeMap<String, String>,
    input: Option<Vec<u8>>,
}

impl Call {
    pub(super) fn new(node: &Node, verb: &str) -> Self {
        let version = if matches!(verb, "STATUS" | "GC") { "1.1.0" } else { "1.0.0" };
        let config = json!({"cniVersion": version, "name": "berth", "type": "berth-cni", "socket": node.socket()});
        Self { netns: node.netns.clone(), program: None, config, env: BTreeMap::new(), input: None }
            .env("CNI_COMMAND", verb)
            .env("CNI_PATH", PLUGIN_DIR)
    }

    pub(super) fn about(self, pod: &Pod) -> Self {
        let call = self
            .env("CNI_CONTAINERID", &pod.id)
            .env("CNI_IFNAME", &pod.ifname)
            .env("CNI_NETNS", &pod.path().to_string_lossy())
            .env("CNI_ARGS", &format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={}", pod.name));
        let follows_add = matches!(call.env["CNI_COMMAND"].as_str(), "CHECK" | "DEL") && !pod.result.is_null();
        if follows_add { call.set("prevResult", pod.result.clone()) } else { call }
    }

    /// Calls one of Debian's plugins instead, such as `portmap`.
    pub fn plugin(mut self, name: &str) -> Self {
        self.program = Some(Path::new(PLUGIN_DIR).join(name));
        self.unset("socket").set("type", name)
    }

    /// Calls another build of `berth-cni`, such as the [`released`](super::released) one.
    pub fn program(self, plugin: PathBuf) -> Self {
        Self { program: Some(plugin), ..self }
    }

    pub fn version(self, version: &str) -> Self {
        self.set("cniVersion", version)
    }

    /// Sets a key of the config, such as `prevResult`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config[key] = value.into();
        self
    }

    pub fn unset(mut self, key: &str) -> Self {
        self.config.as_object_mut().expect("the config is an object").remove(key);
        self
    }

    /// Sets a key of `runtimeConfig`.
    pub fn runtime_config(mut self, key: &str, value: Value) -> Self {
        self.config["runtimeConfig"][key] = value;
        self
    }

    /// Passes a pod annotation.
    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.config["runtimeConfig"]["io.kubernetes.cri.pod-annotations"][key] = value.into();
        self
    }

    /// Adds `KEY=VALUE` to `CNI_ARGS`.
    pub fn cni_arg(mut self, pair: &str) -> Self {
        let args = self.env.entry("CNI_ARGS".to_owned()).or_insert_with(|| "IgnoreUnknown=1".to_owned());
        *args = format!("{args};{pair}");
        self
    }

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.env.insert(key.to_owned(), value.to_owned());
        self
    }

    pub fn env_remove(mut self, key: &str) -> Self {
        self.env.remove(key);
        self
    }

    /// Sends these bytes in place of the config.
    pub fn input(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.input = Some(bytes.into());
        self
    }

    /// Starts the plugin. [`Reply::of`] waits for it.
    #[track_caller]
    pub fn spawn(&self) -> Child {
        let mut command = Command::new(self.program.clone().unwrap_or_else(|| binary("berth-cni")));
        let input = self.input.clone().unwrap_or_else(|| self.config.to_string().into_bytes());
        // Entering first, rather than in a hook, lets the start use vfork, which keeps timings honest.
        self.netns.enter(|| start_with_input(command.envs(&self.env), &input))
    }

    #[track_caller]
    pub fn run(&self) -> Reply {
        Reply::of(self.spawn())
    }

    /// Like a kubelet, runs it again while the answer is "try again later", as on a slow machine it may be.
    #[track_caller]
    pub fn run_until_decided(&self) -> Reply {
        super::wait_some("an answer other than 'try later'", || Some(self.run()).filter(|it| it.json["code"] != 11))
    }
}

/// What a plugin answered.
#[derive(Debug)]
pub struct Reply {
    pub success: bool,
    /// Standard output, or null if that is not JSON.
    pub json: Value,
    pub stdout: String,
    pub stderr: String,
}

impl Reply {
    pub fn of(plugin: Child) -> Self {
        let output = plugin.wait_with_output().expect("a child can be waited for");
        Self {
            success: output.status.success(),
            json: serde_json::from_slice(&output.stdout).unwrap_or_default(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// The result of a call that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(self.success, "the plugin failed: {}{}", self.stdout, self.stderr);
        self.json
    }

    /// The message and details of a call that must have failed with `code`.
    #[track_caller]
    pub fn error(self, code: u64) -> String {
        assert!(!self.success && self.json["code"] == code, "expected error {code}: {}{}", self.stdout, self.stderr);
        let parts = ["msg", "details"].map(|key| self.json[key].as_str().unwrap_or_default());
        parts.join(" ").trim_end().to_owned()
    }
}
