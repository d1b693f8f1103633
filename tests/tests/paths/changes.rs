//! A rolling update that changes `--tunnel`.

use berth_tests::lab::Connection;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::matrix::{Path, assert_all};
use crate::setting::{Setting, Transport};
use crate::site::{Cluster, NODES, Site};

/// A connection on each path that `is_wanted`.
pub fn open_all(site: &Site, is_wanted: impl Fn(&Path) -> bool) -> Vec<(Path, Connection)> {
    // Each takes three descriptors, and a server's thread.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let open = |path: Path| (path, path.open(site).unwrap_or_else(|why| panic!("{path}: {why}")));
    Path::all(&site.setting).into_iter().filter(is_wanted).map(open).collect()
}

#[track_caller]
pub fn assert_alive(when: &str, connections: &[(Path, Connection)]) {
    assert_all(when, connections.iter().map(|(path, it)| (*path, it)), Path::exercise);
}

#[test]
fn changing_the_tunnel_mode_node_by_node_loses_no_connection() {
    let cluster = Cluster::start();
    let mut site = Site::new(&cluster, Setting::strict(Transport::Direct));
    let connections = open_all(&site, |_| true);
    for mode in ["always", "never", "always", "auto"] {
        for node in NODES {
            site.replace_agent(node, mode, |launch| launch);
            assert_alive(&format!("once node {node} has --tunnel {mode}"), &connections);
        }
    }
}
