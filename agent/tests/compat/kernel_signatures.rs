//! The adapters that need root or a cluster, by their signatures. Nothing here runs.

#![expect(dead_code, reason = "compiling is the test")]

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    path::Path,
};

use anyhow::Result;
use berth::{
    cluster::{Cluster, Listener, api::Holder},
    controller::{Api, admin},
    dataplane::{
        announce::announce,
        cleanup::{Cleaner, Thing},
        fastpath::{Device, Hooks, is_shaped, unhook},
        inspect::pod_behind,
        netlink::{
            FoundRoute, Link, Namespace, Netlink,
            monitor::{Change, Monitor},
            survey::Survey,
            tunnel::Tunnel,
            veth::{Veth, reclaim},
        },
        nftables::{self, Listing, Members, Rules, Scope, monitor::Commit},
        socket,
    },
    model::{
        attachment::Attachment,
        explain::{Explanation, LocalPod, Question},
        kernel::Item,
        mesh::Member,
        peers::View,
        status::{Drift, Report},
        wire::{Attached, Failure},
    },
    node::{Board, Masquerade, Node, Pods, explain, server},
};
use ipnet::IpNet;
use tokio::{net::UnixStream, runtime::Handle, sync::mpsc::UnboundedReceiver};

fn netlink(host: &mut Netlink, item: &Item, link: &Link, address: IpAddr, blocks: &[IpNet]) {
    let _: socket::Result<()> = host.put(item).and(host.remove(item));
    let _: socket::Result<Vec<Item>> = host.rules_and_entries(Some(link.index));
    let _: socket::Result<Option<FoundRoute>> = host.route_to(address);
    let _: socket::Result<Vec<FoundRoute>> = host.routes(|found| found.ours && found.devices.contains(&link.index));
    let _: socket::Result<Option<Link>> = host.link(&link.name).and(host.link_at(link.index));
    let _: socket::Result<Vec<Link>> = host.links();
    let _: socket::Result<Survey> = Survey::take(host, blocks);
    let _: socket::Result<HashSet<Change>> = Monitor::open().and_then(|mut monitor| monitor.wait());
    let _: Result<bool> = is_shaped(host, link, link.forwards_ipv4 && link.has_ipv6);
    let _: Result<()> = announce(link, [address].into_iter());
    let _: Option<LocalPod> = pod_behind(link);
}

fn devices(host: &mut Netlink, attachment: &Attachment, tunnel: Tunnel, hooks: &mut Hooks, it: &Device) -> Result<()> {
    let _: Attached = Veth::create(host, Namespace::open(&attachment.sandbox.netns)?, attachment, true)?.describe();
    if let Some(mut veth) = Veth::open(host, attachment)? {
        let _: (Option<Drift>, Vec<Drift>, Link) = (veth.drift()?, veth.repair()?, veth.link);
    }
    let _: (bool, u32) = (reclaim(host, &attachment.key, None)?, tunnel.make(host)?);
    hooks.attach(host, it).and(unhook(host, Path::new(""), it.index))
}

fn cleanup(cleaner: &mut Cleaner, item: Item) -> Result<()> {
    let _: Vec<Result<Thing>> = cleaner.survey();
    cleaner.remove(&Thing::Item(item))
}

fn table(
    Rules { scope: _, translation, snat }: Rules,
    members: &Members,
    changes: &BTreeMap<Member, bool>,
) -> Result<()> {
    let rules = Rules { scope: Scope::Pods { offload: None, tunnel_port: Some(4789) }, translation, snat };
    let present: Option<Listing> = nftables::read()?;
    let _: Option<(String, [u8; 16])> =
        present.as_ref().and_then(|it| Some((it.difference(&rules, members)?, it.fingerprint)));
    for Commit { generation: _, touched_ours: _, touched_rivals: _ } in nftables::monitor::Monitor::open()?.wait()? {}
    nftables::write(&rules, members, present.as_ref()).and(nftables::write_elements(changes))
}

async fn agent(
    (board, masquerade, pods): (Board, Masquerade, Pods),
    (stream, question, view): (UnixStream, Question, View),
    reports: UnboundedReceiver<Report>,
) -> Result<()> {
    let node =
        Node::start(board, masquerade, Some(Pods { view: Vec::new(), tunnel_port: 1, ..pods }), Handle::current())?;
    Listener::see(&node, view);
    let _: Result<Explanation, Failure> = explain::answer(node.board.clone(), question).await;
    tokio::spawn(server::serve(node.clone(), stream, || {}));
    Cluster::new("node".into(), true).await?.run(&node, reports).await;
    Ok(())
}

async fn administration(api: &Api, holder: &Holder) -> Result<()> {
    let _: bool = admin::release_hold(api, "shop", "web", holder).await?;
    let entries: Vec<admin::Entry> = admin::inventory(api).await?;
    admin::release_retained(api, &entries[0]).await
}
