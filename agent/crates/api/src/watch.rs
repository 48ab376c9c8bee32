//! Watches that hold a current copy of objects, and start again after any failure.
//!
//! Each takes a `purpose`, under which [`Api::report`] shows its failures. Under one of the vendor's
//! roles, a watch that is forbidden is replaced by polling.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::Debug;
use std::time::Duration;

use anyhow::Result;
use kube::Resource;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::api::Api;
use crate::list_watch::{Change, Interruption, ListWatch, Polling};
use crate::read_retries::ReadRetries;

/// A watch that lasts this long resets the back-off.
const STABLE_AFTER: Duration = Duration::from_secs(60);

/// A watch of several objects. It stops when dropped.
pub struct Many<Key, Value> {
    /// `None` until the first listing.
    latest: watch::Receiver<Option<BTreeMap<Key, Value>>>,
    task: JoinHandle<()>,
}

impl<Key: Clone, Value: Clone> Many<Key, Value> {
    /// The objects after their next change. The first listing counts as a change.
    pub async fn next(&mut self) -> Result<BTreeMap<Key, Value>> {
        self.latest.changed().await?;
        Ok(self.latest.borrow_and_update().clone().unwrap_or_default())
    }
}

impl<Key, Value> Drop for Many<Key, Value> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A watch of one object, which may not exist. It stops when dropped.
pub struct One<K>(Many<(), K>);

impl<K: Clone> One<K> {
    /// The object after its next change. The first listing counts as a change.
    pub async fn next(&mut self) -> Result<Option<K>> {
        Ok(self.0.next().await?.into_values().next())
    }

    /// Waits for the next change, and replaces `current`.
    pub async fn update(&mut self, current: &mut Option<K>) -> Result<()> {
        *current = self.next().await?;
        Ok(())
    }

    /// Calls `on_change` with each version of the object, however long the watch's owner takes to
    /// ask for it. The future ends with the watch.
    pub fn follow<F: FnMut(Option<&K>)>(
        &self,
        mut on_change: F,
    ) -> impl Future<Output = Result<Infallible>> + use<K, F> {
        let mut latest = self.0.latest.clone();
        async move {
            loop {
                latest.changed().await?;
                on_change(latest.borrow_and_update().as_ref().and_then(|objects| objects.get(&())));
            }
        }
    }

    /// Replaces `current` if there has been a change, without waiting.
    pub fn refresh(&mut self, current: &mut Option<K>) {
        if self.0.latest.has_changed().unwrap_or(false) {
            let latest = self.0.latest.borrow_and_update();
            *current = latest.as_ref().and_then(|objects| objects.get(&()).cloned());
        }
    }
}

/// Watches the object with this name. `poll_interval` applies where it must be polled.
pub fn object<K>(
    api: &Api,
    purpose: &'static str,
    kind: kube::Api<K>,
    name: &str,
    poll_interval: Duration,
) -> One<K>
where
    K: Resource + Clone + PartialEq + DeserializeOwned + Debug + Send + Sync + 'static,
{
    let polling = Polling { interval: poll_interval, name: Some(name.to_owned()) };
    let by_name = format!("metadata.name={name}");
    One(start(api, purpose, kind, by_name, polling, without_managed_fields))
}

fn without_managed_fields<K: Resource>(mut object: K) -> ((), K) {
    object.meta_mut().managed_fields = None;
    ((), object)
}

/// Watches the objects that match a field selector. `reduce` turns each into a key and the part
/// that the caller needs. An update that leaves that part as it was does not count as a change.
pub fn objects<K, Key, Value>(
    api: &Api,
    purpose: &'static str,
    kind: kube::Api<K>,
    field_selector: String,
    reduce: fn(K) -> (Key, Value),
) -> Many<Key, Value>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    Key: Ord + Send + Sync + 'static,
    Value: Clone + PartialEq + Send + Sync + 'static,
{
    let polling = Polling { interval: api.poll_interval, name: None };
    start(api, purpose, kind, field_selector, polling, reduce)
}

fn start<K, Key, Value>(
    api: &Api,
    purpose: &'static str,
    kind: kube::Api<K>,
    field_selector: String,
    polling: Polling,
    reduce: fn(K) -> (Key, Value),
) -> Many<Key, Value>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    Key: Ord + Send + Sync + 'static,
    Value: Clone + PartialEq + Send + Sync + 'static,
{
    let (sender, latest) = watch::channel(None::<BTreeMap<Key, Value>>);
    let api = api.scoped();
    let task = tokio::spawn(async move {
        let polling = api.has_vendor_role.then_some(polling);
        let source = ListWatch {
            kind,
            field_selector,
            liveness: api.liveness.clone(),
            resume_within: api.retry_unit * 2,
            polling,
        };
        let apply = |change| match change {
            Change::Listed(objects) => {
                api.report(purpose, None);
                sender.send_replace(Some(objects.into_iter().map(reduce).collect()));
            }
            Change::Polled(objects) => {
                api.report(purpose, None);
                let polled: BTreeMap<_, _> = objects.into_iter().map(reduce).collect();
                sender.send_if_modified(|known| {
                    // An object that a writer created may have been deleted between two polls.
                    let is_news = polled.is_empty() || known.as_ref() != Some(&polled);
                    *known = Some(polled);
                    is_news
                });
            }
            Change::Applied(object) => {
                let (key, value) = reduce(object);
                sender.send_if_modified(|known| {
                    let before = known.get_or_insert_default().insert(key, value.clone());
                    before != Some(value)
                });
            }
            Change::Deleted(object) => {
                let (key, _) = reduce(object);
                sender.send_modify(|known| {
                    known.get_or_insert_default().remove(&key);
                });
            }
        };
        let mut retries = ReadRetries::new(&api);
        loop {
            let started = Instant::now();
            // Each attempt begins with a listing, which shows when the API server is back. A
            // resumed watch may stay silent.
            let Err(interruption) = source.follow(apply).await;
            if !matches!(interruption, Interruption::Expired) {
                api.report(purpose, Some(interruption.to_string()));
            }
            if started.elapsed() >= STABLE_AFTER {
                retries.reset();
            }
            // No writer starts before the first listing, and a mended role should work soon.
            let was_never_listed = sender.borrow().is_none();
            if was_never_listed || interruption.is_forbidden() {
                retries.wait_briefly().await;
            } else {
                retries.wait().await;
            }
        }
    });
    Many { latest, task }
}
