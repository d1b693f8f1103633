//! berth beside what real nodes and pods run: VPNs, routing daemons, guests, and other callers.

mod callers;
mod marks;
mod pods;
mod routing;
mod rules;
mod underlays;
mod vpn;

use std::process::Command;

use berth_tests::lab::{Node, Run, binary};
use serde_json::Value;

fn berth(node: &Node, arguments: &str) -> Command {
    let mut command = node.command(binary("berth"));
    command
        .args(arguments.split(' '))
        .env("BERTH_SOCKET", node.socket())
        .env("BERTH_CNI_CONF_DIR", node.dir.join("net.d"));
    command
}

/// The JSON that `berth explain` or `berth doctor` prints, whatever it finds.
fn ask(node: &Node, arguments: &str) -> Value {
    serde_json::from_slice(&berth(node, &format!("{arguments} -o json")).attempt(b"").stdout).unwrap()
}
