//! Watches that keep a current copy, and come back after any failure.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use kube::Resource;
use kube::runtime::watcher::{self, Event, watcher};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::StreamExt;

use super::{Api, describe, retries};

const GET_LIMIT: Duration = Duration::from_secs(10);

/// Stops watching when dropped.
pub struct Many<Key, Value> {
    latest: watch::Receiver<Option<BTreeMap<Key, Value>>>,
    task: JoinHandle<()>,
}

pub struct One<K>(Many<(), K>);

impl<Key: Clone, Value: Clone> Many<Key, Value> {
    /// The objects after their next change. The first listing counts as one.
    pub async fn next(&mut self) -> Result<BTreeMap<Key, Value>> {
        self.latest.changed().await?;
        Ok(self.latest.borrow_and_update().clone().unwrap_or_default())
    }
}

impl<K: Clone> One<K> {
    pub async fn next(&mut self) -> Result<Option<K>> {
        Ok(self.0.next().await?.into_values().next())
    }

    /// Replaces `current` at the next change.
    pub async fn update(&mut self, current: &mut Option<K>) -> Result<()> {
        *current = self.next().await?;
        Ok(())
    }

    /// Replaces `current` if there has been a change.
    pub fn refresh(&mut self, current: &mut Option<K>) {
        if self.0.latest.has_changed().unwrap_or(false) {
            *current = self
                .0
                .latest
                .borrow_and_update()
                .as_ref()
                .and_then(|found| found.get(&()).cloned());
        }
    }
}

impl<Key, Value> Drop for Many<Key, Value> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn object<K>(api: &Api, purpose: &'static str, kind: kube::Api<K>, name: &str) -> One<K>
where
    K: Resource + Clone + PartialEq + DeserializeOwned + Debug + Send + Sync + 'static,
{
    One(objects(api, purpose, kind, format!("metadata.name={name}"), bare))
}

/// As [`object`], for an account that may only get it.
pub fn polled<K>(
    api: &Api,
    purpose: &'static str,
    kind: kube::Api<K>,
    name: &str,
    interval: Duration,
) -> One<K>
where
    K: Resource + Clone + PartialEq + DeserializeOwned + Debug + Send + Sync + 'static,
{
    let (publish, latest) = watch::channel(None);
    let (api, name) = (api.clone(), name.to_owned());
    let task = tokio::spawn(async move {
        let mut delays = retries();
        loop {
            let found = match timeout(GET_LIMIT, kind.get_opt(&name)).await {
                Ok(answer) => answer.map_err(|error| describe(&error)),
                Err(_) => Err("no answer within 10s".to_owned()),
            };
            api.report(purpose, found.as_ref().err().cloned());
            let Ok(found) = found else {
                sleep(delays.jittered().max(interval)).await;
                continue;
            };
            let now = Some(BTreeMap::from_iter(found.map(bare)));
            publish.send_if_modified(|known| std::mem::replace(known, now) != *known);
            delays.reset();
            sleep(interval).await;
        }
    });
    One(Many { latest, task })
}

fn bare<K: Resource>(mut object: K) -> ((), K) {
    object.meta_mut().managed_fields = None;
    ((), object)
}

/// `keep` reduces each object to what is needed, and only a change in that wakes anyone.
pub fn objects<K, Key, Value>(
    api: &Api,
    purpose: &'static str,
    kind: kube::Api<K>,
    fields: String,
    keep: fn(K) -> (Key, Value),
) -> Many<Key, Value>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    Key: Ord + Send + Sync + 'static,
    Value: Clone + PartialEq + Send + Sync + 'static,
{
    let (publish, latest) = watch::channel(None::<BTreeMap<Key, Value>>);
    let api = api.clone();
    let task = tokio::spawn(async move {
        let (mut delays, mut listed) = (retries(), BTreeMap::new());
        loop {
            // From the server's cache, which spares etcd when thousands of nodes return at once.
            let mut events = pin!(watcher(
                kind.clone(),
                watcher::Config::default().fields(&fields).any_semantic()
            ));
            let began = Instant::now();
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(object)) => listed.extend([keep(object)]),
                    Ok(Event::InitDone) => {
                        api.report(purpose, None);
                        publish.send_replace(Some(std::mem::take(&mut listed)));
                    }
                    Ok(Event::Apply(object)) => {
                        let (key, value) = keep(object);
                        publish.send_if_modified(|all| {
                            all.get_or_insert_default().insert(key, value.clone()) != Some(value)
                        });
                    }
                    Ok(Event::Delete(object)) => publish.send_modify(|all| {
                        drop(all.get_or_insert_default().remove(&keep(object).0))
                    }),
                    // Listing again is what shows that the server is back.
                    Err(error) => {
                        api.report(purpose, Some(describe(&error)));
                        break;
                    }
                }
            }
            if began.elapsed().as_secs() >= 60 {
                delays.reset();
            }
            sleep(delays.jittered()).await;
        }
    });
    Many { latest, task }
}
