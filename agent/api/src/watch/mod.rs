//! Lists and watches one kind, for the agent and the controller.
//!
//! kube's watcher fails a whole list for one object that it cannot decode, and tells no one of a connection that has
//! died in silence. This one names the object and goes on, and reports the connection within 45 seconds.

mod decode;
mod event;
mod subscriber;
#[cfg(test)]
mod tests;

use std::{io::ErrorKind, marker::PhantomData, pin::pin, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
pub use decode::decode;
use decode::{Change, Identity, Line, Page};
pub use event::{Event, Listing, Name, Notices, Unreadable};
use futures::{AsyncBufReadExt, StreamExt};
use kube::{
    Client, Resource,
    api::{ListParams, WatchParams},
    core::{Request, Selector, Status},
};
use serde::de::DeserializeOwned;
use subscriber::Subscriber;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{backoff::Backoff, client::IDLE_CONNECTION_LIFETIME, objects::MetadataExt};

/// A page is held whole in memory, and a real Node is tens of kilobytes.
const PAGE_SIZE: u32 = 100;
const PAGE_TIMEOUT: Duration = Duration::from_secs(40);
/// A server that ends watches sooner than this is not asked again at once.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);

struct Timing {
    /// The server is asked to end each watch after this time. That end is the sign that the connection lives.
    watch_seconds: u32,
    /// How late the start or the end of a watch may be. By then the client has also dropped every idle connection
    /// that died with this one, so the next attempt gets a new connection.
    grace: Duration,
    retry: Backoff,
}

const TIMING: Timing = Timing {
    watch_seconds: 30,
    grace: IDLE_CONNECTION_LIFETIME.saturating_add(Duration::from_secs(2)),
    retry: Backoff::new(Duration::from_millis(800), Duration::from_secs(30)),
};

pub struct Watch<K> {
    client: Client,
    request: Request,
    selectors: ListParams,
    timing: Timing,
    kind: PhantomData<fn() -> K>,
}

impl<K: Resource<DynamicType = ()> + DeserializeOwned> Watch<K> {
    pub fn all(client: Client) -> Self {
        Self::new(client, None)
    }

    pub fn namespaced(client: Client, namespace: &str) -> Self {
        Self::new(client, Some(namespace))
    }

    fn new(client: Client, namespace: Option<&str>) -> Self {
        let request = Request::new(K::url_path(&(), namespace));
        Self { client, request, selectors: ListParams::default(), timing: TIMING, kind: PhantomData }
    }

    /// Takes a field selector, such as `spec.nodeName=a`.
    pub fn fields(self, selector: &str) -> Self {
        Self { selectors: self.selectors.fields(selector), ..self }
    }

    pub fn labels(self, selector: &Selector) -> Self {
        Self { selectors: self.selectors.labels_from(selector), ..self }
    }

    /// Lists once. `keep` reduces each object to what the caller needs, so that the whole objects never add up.
    pub async fn list<T>(&self, mut keep: impl FnMut(K) -> Option<T>) -> Result<Listing<T>> {
        Ok(self.list_pages(&mut keep).await?.0)
    }

    /// Lists and watches until it is dropped, backing off while that fails. `keep` is as for [`list`](Self::list).
    pub async fn run<T>(self, mut keep: impl FnMut(K) -> Option<T>, each: impl FnMut(Event<T>)) {
        let mut subscriber = Subscriber::new(each);
        let (mut position, mut backoff) = (None::<String>, self.timing.retry);
        let mut has_reconnected = false;
        loop {
            let (start, was_listed) = (Instant::now(), position.is_some());
            let outcome = match &mut position {
                Some(version) => self.follow(version, &mut keep, &mut subscriber).await,
                None => self.list_pages(&mut keep).await.map(|(listing, version)| {
                    position = Some(version);
                    subscriber.listed(listing);
                }),
            };
            let has_lasted = was_listed && start.elapsed() >= SHORTEST_WATCH;
            if has_lasted && (outcome.is_ok() || !subscriber.is_interrupted()) {
                backoff.reset();
            }
            has_reconnected &= was_listed && !has_lasted;
            let was_cut = was_listed && outcome.as_ref().err().is_none_or(|error| error.is::<std::io::Error>());
            match outcome {
                Ok(()) if has_lasted || !was_listed => continue,
                Ok(()) => {}
                Err(error) if was_listed && status_of(&error).is_some_and(needs_list) => position = None,
                Err(error) => {
                    position.take_if(|_| may_hide_a_restore(&error));
                    let is_installed = status_of(&error).is_none_or(|status| status.code != 404);
                    let (kind, cause) = (K::kind(&()), describe(&error));
                    let plural = match kind.strip_suffix('y') {
                        Some(stem) => format!("{stem}ies"),
                        None => format!("{kind}{}", if kind.ends_with('s') { "es" } else { "s" }),
                    };
                    let interruption = is_installed.then(|| {
                        format!("the watch of {plural} was interrupted, and berth works from what it last saw: {cause}")
                    });
                    subscriber.failed(interruption, status_of(&error).is_some_and(|status| status.code == 403));
                }
            }
            // Only an attempt made at once is sure to find that the server has stopped. After a pause it may be back
            // from a restore of etcd, and already past our version again.
            if was_cut && !std::mem::replace(&mut has_reconnected, true) {
                continue;
            }
            sleep(backoff.jittered_pause()).await;
            if let Some(version) = &position
                && self.is_rewound(version).await.unwrap_or_else(|error| may_hide_a_restore(&error))
            {
                position = None;
            }
        }
    }

    /// Whether the server is now behind `position`, as after a restore of etcd that fell wholly within a pause.
    async fn is_rewound(&self, position: &str) -> Result<bool> {
        let Page { metadata, .. } = serde_json::from_str(&self.page_text(&self.selectors.clone().limit(1)).await?)?;
        Ok(position.parse().is_ok_and(|position| metadata.version() < position))
    }

    async fn page_text(&self, params: &ListParams) -> Result<String> {
        let answer = timeout(PAGE_TIMEOUT, self.client.request_text(self.request.list(params)?));
        Ok(answer.await.map_err(|_| silence())??)
    }

    /// Also returns the version from which to watch.
    async fn list_pages<T>(&self, keep: &mut impl FnMut(K) -> Option<T>) -> Result<(Listing<T>, String)> {
        let (mut listing, mut params) = (Listing::default(), self.selectors.clone().limit(PAGE_SIZE));
        loop {
            let text = self.page_text(&params).await?;
            let Page { metadata, items } = serde_json::from_str(&text).context("the answer is not a list")?;
            for item in items.into_iter().flatten() {
                match decode::<K>(item.get())? {
                    Ok(object) => {
                        let name = Name::of(object.meta());
                        listing.objects.extend(keep(object).map(|kept| (name, kept)));
                    }
                    Err(unreadable) => _ = listing.unreadable.insert(unreadable.name.clone(), unreadable),
                }
            }
            if metadata.next_page.is_empty() {
                ensure!(!metadata.resource_version.is_empty(), "the list has no resourceVersion");
                listing.version = metadata.version();
                return Ok((listing, metadata.resource_version));
            }
            params.continue_token = Some(metadata.next_page);
        }
    }

    /// Watches from `position`, which it moves on, until the server ends the watch.
    async fn follow<T>(
        &self,
        position: &mut String,
        keep: &mut impl FnMut(K) -> Option<T>,
        subscriber: &mut Subscriber<T, impl FnMut(Event<T>)>,
    ) -> Result<()> {
        let Timing { watch_seconds, grace, .. } = self.timing;
        let ListParams { label_selector, field_selector, .. } = self.selectors.clone();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default().timeout(watch_seconds) };
        let answer = timeout(grace, self.client.request_stream(self.request.watch(&params, position)?));
        let mut lines = pin!(answer.await.map_err(|_| silence())??.lines());
        subscriber.connected();
        let end = Instant::now() + Duration::from_secs(watch_seconds.into());
        loop {
            // A backlog may take longer than the watch was to last, and its lines show that the connection lives.
            let text = match timeout_at(end.max(Instant::now()) + grace, lines.next()).await.map_err(|_| silence())? {
                None => return Ok(()),
                // Load balancers cut long requests short.
                Some(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
                Some(text) => text?,
            };
            let Line { change, object } = serde_json::from_str(&text).context("the answer is not a watch event")?;
            match change {
                Change::Added | Change::Modified => match decode::<K>(object.get())? {
                    Ok(object) => {
                        let metadata = object.meta();
                        *position = metadata.resource_version.clone().context("an object has no resourceVersion")?;
                        subscriber.changed(Name::of(metadata), metadata.version(), keep(object));
                    }
                    Err(unreadable) => {
                        *position = Identity::of(object.get())?.resource_version;
                        subscriber.cannot_read(unreadable);
                    }
                },
                Change::Deleted => {
                    let identity = Identity::of(object.get())?;
                    subscriber.changed(identity.name(), identity.version(), None);
                    *position = identity.resource_version;
                }
                Change::Bookmark => *position = Identity::of(object.get())?.resource_version,
                Change::Error => return Err(kube::Error::Api(serde_json::from_str(object.get())?).into()),
            }
        }
    }
}

fn silence() -> anyhow::Error {
    anyhow!("the API server does not answer")
}

fn status_of(error: &anyhow::Error) -> Option<&Status> {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status),
        _ => None,
    }
}

/// Whether a watch cannot go on from its version: the kind has gone, or the version is too old or too new.
fn needs_list(status: &Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    matches!(status.code, 404 | 410) || causes.any(|cause| cause.reason == "ResourceVersionTooLarge")
}

/// Whether the server may have been away. If etcd was restored meanwhile, its versions have gone back, and it would
/// accept a watch from the old version and send nothing. A stream that breaks or a request that is refused shows no such thing.
fn may_hide_a_restore(error: &anyhow::Error) -> bool {
    status_of(error).map_or(!error.is::<std::io::Error>(), |status| status.code >= 500)
}

/// kube's errors repeat their sources, so only the two ends of the chain are shown.
fn describe(error: &anyhow::Error) -> String {
    let (outer, root) = (error.to_string(), error.root_cause().to_string());
    match status_of(error) {
        Some(status) => format!("{} ({} {})", status.message, status.code, status.reason),
        None if outer.contains(&root) => outer,
        None => format!("{outer}: {root}"),
    }
}
