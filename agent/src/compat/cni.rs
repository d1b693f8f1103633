pub use berth_cni::main;

pub mod client {
    use std::{path::Path, time::Duration};

    pub use berth_proto::client::Silence;
    use berth_proto::wire::Failure;
    use serde::de::DeserializeOwned;

    use crate::compat::{convert::copy, model::wire::Request};

    #[deprecated = "kept only for older programs"]
    pub fn ask<T: DeserializeOwned>(
        socket: &Path,
        request: &Request,
        patience: Duration,
    ) -> Result<Result<T, Failure>, Silence> {
        berth_cni::client::ask(socket, &copy(request), patience)
    }
}

pub mod install {
    use std::path::PathBuf;

    use anyhow::Result;
    use berth_node::cni_install as today;
    pub use berth_node::cni_install::{USUAL_CONF_DIR, is_config};

    #[deprecated = "kept only for older programs"]
    pub struct Installer {
        today: today::Installer,
    }

    impl Installer {
        pub fn new(bin_dir: Option<PathBuf>, conf_dir: Option<PathBuf>, socket: PathBuf) -> Self {
            Self { today: today::Installer::new(bin_dir, conf_dir, socket) }
        }

        forward! { &mut self fn ensure() -> Result<Vec<PathBuf>>; }
        forward! { &self fn installed() -> Result<Vec<PathBuf>>; }

        pub fn rival(&self) -> Option<String> {
            self.today.other_network().map(|notice| notice.to_string())
        }
    }
}
