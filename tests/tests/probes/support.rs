//! Two nodes on one link, each with an agent and a pod.

use berth_tests::lab::{Agent, Family, Launch, Node, Pod, Run, Status, binary, reach};
use serde_json::Value;

pub const REACHABLE: &str = "PeersReachable";
pub const FALLBACK: &str = "TunnelFallback";
pub const PROBE_PORT: u16 = 48711;
/// What most clouds do.
pub const DROP_PODS: &str = "ip saddr 10.244.0.0/16 drop; ip6 saddr fd00:244::/32 drop";

pub struct Site {
    pub pods: [Pod; 2],
    pub agents: [Agent; 2],
    pub nodes: [Node; 2],
}

impl Site {
    pub fn new(flags: &[&str]) -> Self {
        Self::with(|_, launch| launch.args(flags))
    }

    pub fn with(adjust: impl Fn(usize, Launch) -> Launch) -> Self {
        let nodes = Node::several();
        nodes[0].outside.nft("table bridge link { chain ports { type filter hook prerouting priority 0; }; }");
        let agents = [0, 1].map(|at| adjust(at, nodes[at].agent().peered(&nodes[at], &nodes[1 - at])).start());
        let site = Self { pods: nodes.each_ref().map(Node::add_pod), agents, nodes };
        site.assert_pods_meet();
        site
    }

    /// Replaces the rules of the link between the nodes.
    pub fn filter_link(&self, rules: &str) {
        self.nodes[0]
            .outside
            .nft(&format!("flush chain bridge link ports\ntable bridge link {{ chain ports {{ {rules}\n}}; }}"));
    }

    #[track_caller]
    pub fn assert_pods_meet(&self) {
        for (near, far) in [(&self.pods[0], &self.pods[1]), (&self.pods[1], &self.pods[0])] {
            for family in Family::BOTH {
                assert_eq!(reach(near, far, far.ip(family)), near.ip(family));
            }
        }
    }

    /// Waits for the first node to name the fault, and returns its message.
    #[track_caller]
    pub fn wait_fault(&self, reason: &str) -> String {
        let status = self.agents[0].wait_condition(REACHABLE, "False", reason);
        let message = status.message(REACHABLE).to_owned();
        assert!(message.contains(&self.nodes[1].ip(Family::V4).to_string()), "no peer is named: {message}");
        assert_unhealthy(&self.nodes[0], &self.agents[0], message.split_once("; ").unwrap().0);
        message
    }

    #[track_caller]
    pub fn wait_healthy(&self) {
        for agent in &self.agents {
            agent.wait_status("good health", |status| status["verdict"]["summary"] == "Healthy");
        }
    }
}

/// Checks that the status, `berth status` and the doctor agree on the fault, and that the agent stays ready.
#[track_caller]
pub fn assert_unhealthy(node: &Node, agent: &Agent, cause: &str) {
    let berth = |arguments: &[&str]| {
        let mut command = node.command(binary("berth"));
        command.env("BERTH_SOCKET", node.socket()).env("BERTH_CNI_CONF_DIR", node.dir.join("net.d"));
        command.args(arguments).attempt(b"")
    };
    let status: Status = agent.status();
    assert_eq!(status["verdict"]["severity"], "fault", "{status}");
    let screen = String::from_utf8(berth(&["status"]).stdout).unwrap();
    assert!(screen.contains(status["verdict"]["summary"].as_str().unwrap()) && !screen.contains("Healthy"), "{screen}");

    let doctor = berth(&["doctor", "-o", "json"]);
    let report: Value = serde_json::from_slice(&doctor.stdout).unwrap();
    let is_it =
        |it: &Value| it["severity"] == "fault" && it["cause"].as_str().unwrap().contains(cause) && it["cure"] != "";
    assert!(report["findings"].as_array().unwrap().iter().any(is_it), "no fault says {cause:?}: {report:#}");
    assert_eq!((doctor.status.code(), agent.get("/readyz").unwrap().0), (Some(1), 200));
}
