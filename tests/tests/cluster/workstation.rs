//! A host that is no node, with the real kubectl and the plugin.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::{Command, Output};

use berth_tests::cluster::Cluster;
use berth_tests::lab::{Run, Scratch, binary};
use serde_json::Value;

pub struct Workstation<'a> {
    cluster: &'a Cluster,
    pub folder: Scratch,
}

impl<'a> Workstation<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let folder = Scratch::new();
        symlink(binary("berth"), folder.join("kubectl-berth")).unwrap();
        symlink(cluster.kubectl("").get_program(), folder.join("kubectl")).unwrap();
        let mut config: Value = serde_json::from_str(&cluster.kubectl("config view --flatten -o json").run()).unwrap();
        config["contexts"][0]["name"] = "chosen".into();
        config["current-context"] = "another".into();
        fs::write(folder.join("config"), config.to_string()).unwrap();
        Self { cluster, folder }
    }

    /// The plugin, with a kubeconfig that works only if both flags are honoured.
    pub fn plugin(&self, arguments: &str) -> Command {
        let mut command = self.cluster.kubectl(&format!("berth {arguments} --context chosen --kubeconfig"));
        command.arg(self.folder.join("config")).env("PATH", &*self.folder).env_remove("KUBECONFIG");
        command
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.plugin(&format!("{arguments} -o json")).run()).unwrap()
    }

    #[track_caller]
    pub fn failure(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.plugin(arguments).attempt(b"");
        let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        assert_eq!(status.code(), Some(1), "{text}");
        text
    }
}
