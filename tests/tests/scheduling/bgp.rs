//! Real BGP daemons: on the nodes with the shipped configurations, and on their router.

use std::fs;
use std::path::PathBuf;
use std::process::Child;

use berth_tests::cluster::manifest;
use berth_tests::lab::{Family, Netns, Node, Scratch, spawn_tied, wait_for};

const ROUTER: &str = r#"
router id 192.0.2.1;
protocol device {}
protocol bfd { interface "*" { interval 1 s; multiplier 3; }; }
protocol kernel { ipv4 { export all; }; }
protocol kernel { ipv6 { export all; }; }
template bgp node { local as 65000; bfd on; passive; error wait time 1, 1; }
protocol bgp from node { neighbor 192.0.2.11 as 65001; ipv4 { import all; export none; }; }
protocol bgp from node { neighbor 192.0.2.12 as 65001; ipv4 { import all; export none; }; }
protocol bgp from node { neighbor 2001:db8::11 as 65001; ipv6 { import all; export none; }; }
protocol bgp from node { neighbor 2001:db8::12 as 65001; ipv6 { import all; export none; }; }
"#;

/// Dropping it ends its processes.
pub struct Speaker {
    processes: Vec<Child>,
    pub folder: Scratch,
}

fn program(variable: &str, name: &str) -> String {
    let folder = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is set, as `cargo xtask test` does"));
    PathBuf::from(folder).join(name).display().to_string()
}

fn shipped(name: &str) -> String {
    fs::read_to_string(manifest(&format!("bgp/{name}"))).unwrap()
}

impl Speaker {
    fn new(config: &str) -> Self {
        let folder = Scratch::new();
        fs::write(folder.join("config"), config).unwrap();
        Self { processes: Vec::new(), folder }
    }

    /// Runs `line` in the folder, with mounts of its own.
    fn run(&mut self, netns: &Netns, line: &str) {
        let mut command = netns.command("unshare");
        command.args(["--mount", "--propagation=slave", "sh", "-ec", &format!("exec >> log 2>&1; {line}")]);
        command.current_dir(&*self.folder);
        self.processes.push(spawn_tied(command));
    }

    fn bird_with(netns: &Netns, config: &str) -> Self {
        let mut speaker = Self::new(config);
        speaker.run(netns, &format!("exec {} -d -c config -s socket", program("BERTH_BIRD_DIR", "bird")));
        wait_for("BIRD to start", || speaker.folder.join("socket").exists());
        speaker
    }

    pub fn router(netns: &Netns) -> Self {
        Self::bird_with(netns, ROUTER)
    }

    pub fn bird(node: &Node) -> Self {
        Self::bird_with(node, &shipped("bird.conf"))
    }

    pub fn frr(node: &Node) -> Self {
        let mut speaker = Self::new(&shipped("frr.conf").replace("192.0.2.11", &node.ip(Family::V4).to_string()));
        fs::write(speaker.folder.join("group"), "root:x:0:\nfrrvty:x:900:root\n").unwrap();
        // FRR wants its user in that group, and writes to those folders.
        let mounts =
            "mount --bind group /etc/group; for it in /run /var/lib /var/tmp; do mount -t tmpfs none $it; done";
        for (name, config) in [("zebra", "/dev/null"), ("bfdd", "/dev/null"), ("bgpd", "$PWD/config")] {
            let options = format!("-u root -g root -P 0 --log stdout -z $PWD/zserv --vty_socket $PWD -f {config}");
            speaker.run(node, &format!("{mounts}; exec {} {options}", program("BERTH_NEW_FRR_DIR", name)));
            wait_for(&format!("{name} to start"), || speaker.folder.join(format!("{name}.vty")).exists());
        }
        speaker
    }
}

impl Drop for Speaker {
    fn drop(&mut self) {
        for process in &mut self.processes {
            _ = process.kill();
            _ = process.wait();
        }
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.folder.join("log")).unwrap_or_default());
        }
    }
}
