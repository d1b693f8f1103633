//! A cluster's certificates and kubeconfigs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::lab::{Run, Scratch};

pub struct Pki {
    folder: Scratch,
    server: String,
}

impl Pki {
    /// Makes `ca.crt` and `ca.key`, for a cluster whose API is at the URL `server`.
    pub fn new(server: String) -> Self {
        let pki = Self { folder: Scratch::new(), server };
        pki.request("ca", "/CN=berth-test-ca").run();
        pki
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn request(&self, name: &str, subject: &str) -> Command {
        let mut command = Command::new("openssl");
        command.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split(' '));
        command.args(["-subj", subject, "-keyout", &format!("{name}.key"), "-out", &format!("{name}.crt")]);
        command.current_dir(self.folder());
        command
    }

    /// Makes `NAME.crt` and `NAME.key`, good for a client and for a server at `addresses`, and returns a kubeconfig.
    pub fn issue(&self, name: &str, subject: &str, addresses: &[String]) -> PathBuf {
        let mut command = self.request(name, subject);
        command.args(["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]);
        command.args(["-addext", "extendedKeyUsage=serverAuth,clientAuth"]);
        if !addresses.is_empty() {
            command.args(["-addext", &format!("subjectAltName=IP:{}", addresses.join(",IP:"))]);
        }
        command.run();
        let [certificate, key] = ["crt", "key"].map(|kind| self.folder.join(format!("{name}.{kind}")));
        self.kubeconfig(name, json!({"client-certificate": certificate, "client-key": key}))
    }

    pub fn kubeconfig(&self, name: &str, user: Value) -> PathBuf {
        let cluster = json!({"server": self.server, "certificate-authority": self.folder.join("ca.crt")});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        let path = self.folder.join(format!("{name}.conf"));
        fs::write(&path, config.to_string()).expect("the folder is writable");
        path
    }
}
