//! The watches that network policy needs. Only those of the policies always run.

use std::cell::{Cell, RefCell};

use berth_api::{
    objects::{
        CLUSTER_POLICY_DEFINITION, ClusterNetworkPolicy, Definition, MetadataExt, Namespace, NetworkPolicy, Node, Pod,
    },
    watch::{Event, Name, Notices, Watch},
};
use berth_policy::network::{KnownNode, Labels};
use berth_proto::notice::Watched;
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{
    addresses_writer,
    messages::{Input, Kind, Names, Object, Requests, Run, Seen},
    shell::Handle,
};
use crate::cluster::{listener::Listener, on_demand::while_wanted};

/// The machine's side of the API.
#[derive(Clone)]
pub struct PolicyApi {
    pub(super) machine: Handle,
    pub(super) requests: watch::Receiver<Requests>,
}

/// Where one run of a watch delivers.
struct Outlet<'a, L> {
    machine: &'a Handle,
    listener: &'a L,
    kind: Kind,
    watched: Watched,
    run: Run,
}

impl PolicyApi {
    /// Passes on what the node's own watch of its Pods sees.
    pub fn see_own_pods(&self, seen: Seen) {
        self.machine.send(Input::Seen(Kind::OwnPods, 0, seen));
    }

    /// Runs for ever.
    pub async fn run(&self, client: Client, listener: &impl Listener) {
        let outlet = |kind, watched, run| Outlet { machine: &self.machine, listener, kind, watched, run };
        let policy =
            |it: NetworkPolicy| Some(Object::Policy(it.spec.read(it.metadata.namespace(), it.metadata.name()).into()));
        let namespace = |it: Namespace| Some(Object::Namespace(Labels::new(it.metadata.labels.as_ref())));
        let pod = |it: Pod| it.for_policy().filter(|pod| !pod.addresses.is_empty()).map(Object::Pod);
        let node = |it: Node| {
            Some(Object::Node(KnownNode {
                labels: Labels::new(it.metadata.labels.as_ref()),
                addresses: it.addresses().collect(),
            }))
        };
        let running_pods = || Watch::all(client.clone()).fields("status.phase!=Succeeded,status.phase!=Failed");
        let demand = |kind| move |requests: &Requests| requests.watches.get(&kind).copied();
        tokio::join!(
            outlet(Kind::NetworkPolicies, Watched::NetworkPolicies, 0).follow(Watch::all(client.clone()), policy),
            cluster_policies(&client, |watched| outlet(Kind::ClusterNetworkPolicies, watched, 0)),
            while_wanted(self.requests.clone(), demand(Kind::Namespaces), async |run| {
                outlet(Kind::Namespaces, Watched::Namespaces, run).follow(Watch::all(client.clone()), namespace).await
            }),
            while_wanted(self.requests.clone(), demand(Kind::Pods), async |run| {
                outlet(Kind::Pods, Watched::PeerPods, run).follow(running_pods(), pod).await
            }),
            while_wanted(self.requests.clone(), demand(Kind::Nodes), async |run| {
                outlet(Kind::Nodes, Watched::PeerNodes, run).follow(Watch::all(client.clone()), node).await
            }),
            addresses_writer::run(&client, self.requests.clone(), &self.machine, listener),
        );
    }
}

/// Watches the CRD, so that its first policy takes effect at once, and no node polls for a kind that is not there.
async fn cluster_policies<'a, L: Listener + 'a>(client: &Client, outlet: impl Fn(Watched) -> Outlet<'a, L>) {
    let (is_served, definitions) = (watch::Sender::new(None), outlet(Watched::Definitions));
    let set = |serves: bool| _ = is_served.send_if_modified(|it| it.replace(serves) != Some(serves));
    let each = |event| match event {
        Event::Listed(listing) if listing.unreadable.is_empty() => set(!listing.objects.is_empty()),
        Event::Changed { object, .. } => set(object.is_some()),
        Event::Notices(notices) => definitions.notify(notices),
        _ => {}
    };
    let definition = Watch::all(client.clone()).fields(&format!("metadata.name={CLUSTER_POLICY_DEFINITION}"));
    let policy = |it: ClusterNetworkPolicy| Some(Object::Policy(it.spec.read(it.metadata.name()).into()));
    tokio::join!(
        definition.run(|it: Definition| it.serves_cluster_policies().then_some(()), each),
        while_wanted(
            is_served.subscribe(),
            |it| *it,
            async |is_served| match is_served {
                true => outlet(Watched::ClusterNetworkPolicies).follow(Watch::all(client.clone()), policy).await,
                false => definitions.send(Seen::Listed(Names::default())),
            }
        ),
    );
}

impl<L: Listener> Outlet<'_, L> {
    fn send(&self, seen: Seen) {
        self.machine.send(Input::Seen(self.kind, self.run, seen));
    }

    /// A missing right shows in the condition `NetworkPolicy`, and says nothing against the connection.
    fn notify(&self, notices: Notices) {
        self.send(Seen::Forbidden(notices.is_forbidden));
        let interruption = notices.interruption.filter(|_| !notices.is_forbidden);
        self.listener.notify_of_watch(self.watched, Notices { interruption, ..notices });
    }

    async fn follow<K>(self, watch: Watch<K>, read: impl Fn(K) -> Option<Object>)
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        // A watch that is stopped takes its troubles with it.
        let outlet = Withdrawing(self);
        // Each object is passed on at once and none is kept, so a change looks like a deletion but for `has_object`.
        let (names, has_object) = (RefCell::new(Names::default()), Cell::new(false));
        let keep = |object: K| {
            let name = Name::of(object.meta());
            names.borrow_mut().insert(&name);
            has_object.set(true);
            outlet.0.send(Seen::Object(name, read(object)));
            None::<()>
        };
        let each = |event| match event {
            Event::Listed(listing) => {
                listing.unreadable.keys().for_each(|name| names.borrow_mut().insert(name));
                has_object.set(false);
                outlet.0.send(Seen::Listed(names.take()));
            }
            Event::Changed { name, .. } if !has_object.take() => outlet.0.send(Seen::Object(name, None)),
            Event::Changed { .. } | Event::Failed { .. } => _ = names.take(),
            Event::Notices(notices) => outlet.0.notify(notices),
            Event::Unreadable(_) => {}
        };
        watch.run(keep, each).await;
    }
}

struct Withdrawing<'a, L: Listener>(Outlet<'a, L>);

impl<L: Listener> Drop for Withdrawing<'_, L> {
    fn drop(&mut self) {
        self.0.notify(Notices::default());
    }
}
