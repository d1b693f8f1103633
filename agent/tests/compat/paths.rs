//! Every path that the first release had. This file only has to compile.

#![expect(unused_imports, reason = "naming them is the test")]

mod cli {
    use berth::cli::{Output, main};
}

mod cli_check_config {
    use berth::cli::check_config::{Args, run};
}

mod cli_compat {
    use berth::cli::compat::{DEFAULT_CHAIN, GoSwitch, MasqArgs, chain_name, normalise};
}

mod cli_location {
    use berth::cli::location::{Location, listen_address};
}

mod cli_retire {
    use berth::cli::retire::{Args, run};
}

mod cli_table {
    use berth::cli::table::{Cell, Tone, harmless, shorten, table, table_within};
}

mod cluster {
    use berth::cluster::{Cluster, Listener};
}

mod cluster_api {
    use berth::cluster::api::{
        Address, ClaimRef, DEFAULT_CLASS, ERROR_ALLOCATING_POD, FINALIZER, Holder, IPAMClaim, IPAMClaimSpec,
        IPAMClaimStatus, IPAllocation, IPAllocationSpec, IPClaim, IPClaimSpec, IPClaimStatus, IPClass, IPClassSpec,
        IPClassStatus, IPPool, IPPoolSpec, IPPoolStatus, IpFamily, OUT_OF_SERVICE, OwnerPod, Purpose, ReclaimPolicy,
        Requirement, Reservations, Retention, Selector, crds,
    };
}

mod cluster_api_names {
    use berth::cluster::api::names::{
        ADDRESS_POLICY, ANNOTATIONS, CLAIM, CLASS, CONFIG, CONTROLLER, DEFAULT_NETWORK, DRAIN_POD_CIDRS, FULL_TAINT,
        IP_RESOURCE, IS_NODE_BLOCK_CLASS, MAX_NAMES, MIRROR_LABEL, NAMESPACE, NODE_BLOCK, NODE_BLOCK_NAMESPACE,
        OVN_IPAM_CLAIM, PodIdentity, RESERVE_FIRST, RETIRED_POD_CIDRS, WAITING_FOR, Wants, backing_claim, block_claim,
        fit, has_ended, is_name, is_plain,
    };
}

mod cluster_demands {
    use berth::cluster::demands::{Demands, Taint, Term};
}

mod cluster_uninstall {
    use berth::cluster::uninstall::{NodeSurvey, Survey, Uninstall};
}

mod cni {
    use berth::cni::main;
}

mod cni_client {
    use berth::cni::client::{Silence, ask};
}

mod cni_install {
    use berth::cni::install::{Installer, USUAL_CONF_DIR, is_config};
}

mod controller {
    use berth::controller::{Api, Election, run};
}

mod controller_admin {
    use berth::controller::admin::{Entry, Use, inventory, release_hold, release_retained};
}

mod dataplane_announce {
    use berth::dataplane::announce::{announce, sysctls};
}

mod dataplane_cleanup {
    use berth::dataplane::cleanup::{Cleaner, Thing};
}

mod dataplane_config_files {
    use berth::dataplane::config_files::{folder, read};
}

mod dataplane_config_watch {
    use berth::dataplane::config_watch::{ConfigWatch, Touch};
}

mod dataplane_conntrack {
    use berth::dataplane::conntrack::{Entry, delete_where, flows, shorten};
}

mod dataplane_drops {
    use berth::dataplane::drops::{Counter, read};
}

mod dataplane_fastpath {
    use berth::dataplane::fastpath::{
        Device, Hook, Hooks, Maps, Settings, is_own_filter, is_shaped, load, pins, qdisc_note, unhook,
    };
}

mod dataplane_foreign {
    use berth::dataplane::foreign::{
        Chains, OldChain, Packet, delete_own_table, dropping_chains, every_old_chain, old_chains, own_families, retire,
        service,
    };
}

mod dataplane_inspect {
    use berth::dataplane::inspect::{
        Address, Device, Network, Route, Routes, forwarding_off, may_read, own_table, pod_behind, pods,
    };
}

mod dataplane_inspect_sets {
    use berth::dataplane::inspect::sets::{holds, is_cluster_ip, is_uplink, ranges, serves_pods};
}

mod dataplane_netlink {
    use berth::dataplane::netlink::{Filter, FoundRoute, Link, Namespace, Netlink};
}

mod dataplane_netlink_monitor {
    use berth::dataplane::netlink::monitor::{Change, Monitor};
}

mod dataplane_netlink_survey {
    use berth::dataplane::netlink::survey::Survey;
}

mod dataplane_netlink_tunnel {
    use berth::dataplane::netlink::tunnel::Tunnel;
}

mod dataplane_netlink_veth {
    use berth::dataplane::netlink::veth::{Veth, reclaim};
}

mod dataplane_nftables {
    use berth::dataplane::nftables::{
        Listing, Members, Rules, Scope, drop_cause, generation, read, reset_bit, set_name, write, write_elements,
    };
}

mod dataplane_nftables_monitor {
    use berth::dataplane::nftables::monitor::{Commit, Monitor};
}

mod dataplane_process {
    use berth::dataplane::process::{claim_node, release_memory, spare_memory};
}

mod dataplane_socket {
    use berth::dataplane::socket::{
        BUFFER, Error, HEADER, Message, Result, Socket, attribute, attributes, found, text, word,
    };
}

mod dataplane_sysctl {
    use berth::dataplane::sysctl::{for_fast_path, forwarding, of_device, read, write};
}

mod ipam {
    use berth::ipam::{Block, Journal, Ledger, Load, Record, RecordId, Usage, static_band_len};
}

mod ipam_class {
    use berth::ipam::class::{Shape, resolve};
}

mod ipam_pool {
    use berth::ipam::pool::Layout;
}

mod ipam_scope {
    use berth::ipam::scope::{Scope, fingerprint, includes, project, show};
}

mod ipam_sizing {
    use berth::ipam::sizing::{
        Bands, Blocks, Fit, MAX_NODES, MAX_SERVICES, Offer, PRIVATE, Plan, Purpose, Range, Request, Scheme, Size,
        Space, Workload, check_range, plan, size,
    };
}

mod ipam_sizing_amount {
    use berth::ipam::sizing::amount::{Milli, cpu, headroom, memory};
}

mod ipam_supply {
    use berth::ipam::supply::{Decision, Facts, Supply};
}

mod model {
    use berth::model::{clip, digest, hex, list};
}

mod model_alias {
    use berth::model::alias::{MAX_ALIAS, decode, encode};
}

mod model_attachment {
    use berth::model::attachment::{
        Attachment, Key, MAX_CONTAINER_ID, PodRef, Sandbox, VETH_PREFIX, is_host_interface,
    };
}

mod model_blocks {
    use berth::model::blocks::{
        BlockClaim, BlockClass, Classes, Errand, News, Offer, OwnNode, PodName, PodNeed, Pods, Settings,
    };
}

mod model_condition {
    use berth::model::condition::{
        ALLOCATED, Condition, Conditions, FAST_PATH, POLICY_VALID, PROGRAMMED, State, Truth,
    };
}

mod model_damper {
    use berth::model::damper::{Damper, contested};
}

mod model_explain {
    use berth::model::explain::{
        Effect, Explanation, Facts, Flow, Hop, LocalPod, Matched, Obstacle, Offload, Outcome, Question, Service, Step,
        TCP, UDP, Way, parse_destination,
    };
}

mod model_holds {
    use berth::model::holds::{
        ClaimFacts, ClaimName, Hold, News, NodeId, Order, Span, Write, first_addresses, interface_address,
        network_status,
    };
}

mod model_kernel {
    use berth::model::kernel::{
        BERTH_ID, CLAIM_METRIC, Element, Item, MAIN_TABLE, NODE_METRIC, Neighbour, POD_METRIC, Route, Set, TUNNEL,
        UNHELD_METRIC, UNREACHABLE_METRIC,
    };
}

mod model_mesh {
    use berth::model::mesh::{Delta, Member, Mesh, note};
}

mod model_mesh_claimed {
    use berth::model::mesh::claimed::{Claimed, MAX_ANNOUNCED, is_for_a_claim};
}

mod model_net {
    use berth::model::net::{Family, Mac, check_block, from_bytes, is_host, number, octets, overlap};
}

mod model_peers {
    use berth::model::peers::{NodeFacts, Plan, TunnelMode, Underlay, View, parse_block, plan, tunnel_mac};
}

mod model_placement {
    use berth::model::placement::{Claims, Moves, Placement};
}

mod model_status {
    use berth::model::status::{
        AttachmentStatus, BlockStatus, Calls, Counts, Drift, Dropped, Event, FastPathStatus, Hooking, Meters,
        PeerCounts, PolicyStatus, Report, Settings, Status, Tally, Traffic,
    };
}

mod model_wire {
    use berth::model::wire::{Add, Attached, Code, DEFAULT_SOCKET, Failure, MAX_REQUEST, Request, Response};
}

mod node {
    use berth::node::{Board, FastPathMode, Masquerade, Node, Part, Pods, spawn};
}

mod node_explain {
    use berth::node::explain::{answer, from_kernel};
}

mod node_server {
    use berth::node::server::{bind, serve};
}

mod policy {
    use berth::policy::{
        ConfigError, MAX_FILE_BYTES, MAX_RANGES, MIN_RESYNC, Options, PRIVATE, Parsed, Policy, PortRanges, Rule,
        Translation, Verdict, files_in_manifest, parse,
    };
}

mod policy_duration {
    use berth::policy::duration::{format, parse};
}

mod policy_explain {
    use berth::policy::explain::{explain, source_for};
}

mod status {
    use berth::status::{Source, metrics_router, router, serve};
}

mod status_connections {
    use berth::status::connections::{Listener, Reprieve, accept_all};
}

mod store {
    use berth::store::{FORMAT, Opened, Store};
}

mod store_tombstones {
    use berth::store::tombstones::{Tombstone, Tombstones};
}
