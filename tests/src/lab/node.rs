//! A node, and the outside host at the other end of its uplink.

use std::fs;
use std::net::IpAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use ipnet::IpNet;
use nix::mount::{MsFlags, mount};

use super::{Call, Family, Launch, Netns, Pod, Scratch, binary};

/// The masquerade config that every node starts with.
pub const POLICY: &str = "nonMasqueradeCIDRs: [10.99.0.0/16, 'fd00:99::/64']\n";

/// A namespace with an uplink `eth0`, and the folders that an agent needs. Forwarding starts off.
///
/// Node n, from 1, has 192.0.2.(10+n) and 2001:db8::(10+n), and the blocks 10.244.n.0/24 and fd00:244:n::/64.
pub struct Node {
    pub netns: Netns,
    /// The nodes' router, on its link `lan`. It holds [`Family::exempt`] and [`Family::masqueraded`]
    /// and routes each node's blocks to it.
    pub outside: Netns,
    pub dir: Scratch,
    number: u8,
}

impl Node {
    #[expect(clippy::new_without_default, reason = "it changes the machine")]
    pub fn new() -> Self {
        let node = Self::plugged_into(&router(), host(), 1, "lan");
        address_router(&node.outside);
        node.route_blocks();
        node
    }

    /// Nodes on one link, which is a bridge in the outside host. Node n hangs on its port `portN`.
    pub fn several<const N: usize>() -> [Self; N] {
        let outside = Self::shared_link();
        std::array::from_fn(|index| Self::joining(&outside, u8::try_from(index + 1).expect("few nodes"), |_| {}))
    }

    /// The outside host of [`Node::several`], with no node on its link yet.
    pub fn shared_link() -> Netns {
        let outside = router();
        outside.ip_batch("link add lan address 02:00:00:00:00:01 type bridge mcast_snooping 0");
        address_router(&outside);
        outside
    }

    /// One more node on the link of [`Node::several`]. `prepare` runs before it has an uplink.
    pub fn joining(outside: &Netns, number: u8, prepare: impl FnOnce(&Netns)) -> Self {
        let netns = host();
        prepare(&netns);
        let node = Self::plugged_into(outside, netns, number, &format!("port{number}"));
        outside.ip_batch(&format!("link set port{number} master lan up"));
        node.route_blocks();
        node
    }

    /// Frees its number at once for another node. A namespace that is only dropped ends some time later.
    pub fn unplug(&self) {
        self.ip_batch("link del eth0");
        self.outside.ip_batch("neighbour flush dev lan");
    }

    fn plugged_into(outside: &Netns, netns: Netns, number: u8, port: &str) -> Self {
        let node = Self { netns, outside: outside.clone(), dir: Scratch::new(), number };
        node.set_sysctl("ipv4/ip_forward", "0");
        node.ip_batch(&format!(
            "link add eth0 type veth peer name {port} netns {}
             address add {}/24 dev eth0
             address add {}/64 dev eth0
             link set eth0 up
             route add default via {}
             route add default via {}",
            outside.name(),
            node.ip(Family::V4),
            node.ip(Family::V6),
            Family::V4.gateway(),
            Family::V6.gateway(),
        ));
        for folder in ["config", "run", "bpffs"] {
            fs::create_dir(node.dir.join(folder)).expect("the node's folder is writable");
        }
        mount(Some("bpf"), &node.bpffs(), Some("bpf"), MsFlags::empty(), None::<&str>).expect("root can mount a bpffs");
        node.write_config(POLICY);
        node
    }

    fn route_blocks(&self) {
        let routes = Family::BOTH.map(|family| format!("route replace {} via {}", self.block(family), self.ip(family)));
        // Reading a link makes the kernel act on its carrier now, not a second later.
        self.outside.ip_batch(&format!("{}\nlink show lan", routes.join("\n")));
        self.ip_batch("link show eth0");
    }

    /// The uplink's address.
    pub fn ip(&self, family: Family) -> IpAddr {
        let host = 10 + self.number;
        family.address(&format!("192.0.2.{host}"), &format!("2001:db8::{host}"))
    }

    /// The block that [`Node::agent`] gets unless told otherwise.
    pub fn block(&self, family: Family) -> IpNet {
        let number = self.number;
        family.pick(format!("10.244.{number}.0/24"), format!("fd00:244:{number}::/64")).parse().expect("a CIDR")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir.join("state")
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.join("run/agent.sock")
    }

    pub fn config(&self) -> PathBuf {
        self.dir.join("config/ip-masq-agent")
    }

    /// A private bpffs, which outlives agents.
    pub fn bpffs(&self) -> PathBuf {
        self.dir.join("bpffs")
    }

    /// Replaces the masquerade config atomically.
    pub fn write_config(&self, text: impl AsRef<[u8]>) {
        let draft = self.dir.join("config.draft");
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, self.config())).expect("the config is writable");
    }

    /// Prepares a standalone agent with this node's blocks and folders.
    pub fn agent(&self) -> Launch {
        Launch::new(self)
    }

    /// `berth` on this node and with its folders, with these arguments, split at white space.
    pub fn berth(&self, arguments: &str) -> Command {
        let mut command = self.command(binary("berth"));
        command.env("BERTH_SOCKET", self.socket()).env("BERTH_STATE_DIR", self.state_dir());
        command.args(arguments.split_whitespace());
        command
    }

    /// Prepares a call of `berth-cni` about `pod`, as a runtime would make it.
    pub fn cni(&self, verb: &str, pod: &Pod) -> Call {
        Call::new(self, verb).about(pod)
    }

    /// Prepares a call that is about no pod: STATUS, GC or VERSION.
    pub fn cni_alone(&self, verb: &str) -> Call {
        Call::new(self, verb)
    }

    /// Makes a pod and ADDs it.
    #[track_caller]
    pub fn add_pod(&self) -> Pod {
        self.add_pod_with(|call| call)
    }

    /// Makes a pod and ADDs it with a call that `adjust` has changed.
    #[track_caller]
    pub fn add_pod_with(&self, adjust: impl FnOnce(Call) -> Call) -> Pod {
        let mut pod = Pod::new();
        pod.result = adjust(self.cni("ADD", &pod)).run().ok();
        pod
    }

    #[track_caller]
    pub fn del_pod(&self, pod: &Pod) {
        self.cni("DEL", pod).run().ok();
    }
}

impl Deref for Node {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}

/// A namespace whose addresses work at once, and that does not inherit the machine's source filter.
fn host() -> Netns {
    let netns = Netns::new();
    for scope in ["all", "default"] {
        netns.set_sysctl(&format!("ipv6/conf/{scope}/accept_dad"), "0");
        netns.set_sysctl(&format!("ipv4/conf/{scope}/rp_filter"), "0");
    }
    netns
}

fn router() -> Netns {
    let netns = host();
    netns.set_sysctl("ipv4/ip_forward", "1");
    netns.set_sysctl("ipv6/conf/all/forwarding", "1");
    netns
}

fn address_router(outside: &Netns) {
    let addresses = Family::BOTH.map(|family| {
        let length = family.pick(24, 64);
        format!(
            "address add {}/{length} dev lan\naddress add {} dev lo\naddress add {} dev lo",
            family.gateway(),
            family.exempt(),
            family.masqueraded()
        )
    });
    outside.ip_batch(&format!("{}\nlink set lan up", addresses.join("\n")));
}
