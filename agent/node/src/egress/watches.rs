//! The watch of EgressPolicies, and that of Namespaces while there are any.

use std::collections::BTreeSet;

use berth_api::{
    crd::EgressPolicy,
    objects::Namespace,
    watch::{Event, Listing, Notices, Watch},
};
use berth_policy::network::Labels;
use berth_proto::notice::Watched;
use kube::Client;
use tokio::sync::watch;

use super::messages::{EgressEvent, KnownPolicy};
use crate::cluster::{listed::Listed, listener::Listener, on_demand::while_wanted};

/// Runs for ever.
pub async fn run(client: Client, listener: &impl Listener) {
    let (tell, names) = (|event| listener.see_egress(event), watch::Sender::new(BTreeSet::new()));
    let each = |event: Event<KnownPolicy>| match event {
        Event::Listed(listing) => {
            let listed = Listed::of(listing, |it| it.name);
            names.send_replace(listed.objects.keys().chain(&listed.unreadable).cloned().collect());
            tell(EgressEvent::Policies(listed));
        }
        Event::Changed { name, object, .. } => {
            names.send_if_modified(|all| {
                if object.is_some() { all.insert(name.name.clone()) } else { all.remove(&name.name) }
            });
            tell(EgressEvent::Policy(name.name, object));
        }
        Event::Failed { is_installed: false } => {
            names.send_replace(BTreeSet::new());
            tell(EgressEvent::Policies(Listed::of(Listing::default(), |it| it.name)));
        }
        // A missing right shows in the condition `EgressPolicy`, and says nothing against the connection.
        Event::Notices(notices) => {
            tell(EgressEvent::Forbidden(notices.is_forbidden));
            let interruption = notices.interruption.filter(|_| !notices.is_forbidden);
            listener.notify_of_watch(Watched::EgressPolicies, Notices { interruption, ..notices });
        }
        Event::Failed { .. } | Event::Unreadable(_) => {}
    };
    tokio::join!(
        Watch::all(client.clone()).run(|it: EgressPolicy| Some(KnownPolicy::of(&it)), each),
        while_wanted(
            names.subscribe(),
            |all| Some(!all.is_empty()),
            async |is_wanted| match is_wanted {
                true => namespaces(&client, listener).await,
                false => {
                    tell(EgressEvent::Namespaces(None));
                    listener.notify_of_watch(Watched::EgressNamespaces, Notices::default());
                }
            }
        ),
    );
}

async fn namespaces(client: &Client, listener: &impl Listener) {
    let tell = |event| listener.see_egress(event);
    let each = |event| match event {
        Event::Listed(listing) => tell(EgressEvent::Namespaces(Some(Listed::of(listing, |it| it.name)))),
        Event::Changed { name, object, .. } => tell(EgressEvent::Namespace(name.name, object)),
        Event::Notices(notices) => listener.notify_of_watch(Watched::EgressNamespaces, notices),
        Event::Failed { .. } | Event::Unreadable(_) => {}
    };
    Watch::all(client.clone()).run(|it: Namespace| Some(Labels::new(it.metadata.labels.as_ref())), each).await;
}
