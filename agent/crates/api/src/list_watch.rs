//! Lists objects and then follows their changes, with a time limit on every request.
//!
//! Kube's watcher has no limit on a listing, and resumes a silent watch without saying so. It also
//! has no answer to a role that forbids listing or watching.

use std::convert::Infallible;
use std::fmt::Debug;
use std::io;
use std::pin::pin;
use std::time::Duration;

use humantime::format_duration;
use kube::api::{ListParams, ObjectList, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use thiserror::Error;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::StreamExt;

use crate::client::{REQUEST_TIMEOUT, describe, is_forbidden};
use crate::jitter;
use crate::liveness::Liveness;
use crate::status::GONE;

/// Limits the rate against a server that ends each watch at once, with no event.
const SHORTEST_EMPTY_WATCH: Duration = Duration::from_millis(500);
/// A watch that was forbidden is tried again after this many polls, in case the role was mended.
const POLLS_BETWEEN_ATTEMPTS: u32 = 12;

pub enum Change<K> {
    Listed(Vec<K>),
    /// Like a listing, but most likely the same as the last one.
    Polled(Vec<K>),
    Applied(K),
    Deleted(K),
}

/// Why the objects must be listed again.
#[derive(Debug, Error)]
pub enum Interruption {
    /// This is routine. The server keeps only a few minutes of changes.
    #[error("the resource version has expired")]
    Expired,
    #[error("no answer within {}", format_duration(*.0))]
    Silent(Duration),
    /// A ping that gets no answer closes the connection, and the error does not tell the two apart.
    #[error("the connection was closed or has stopped answering: {}", describe(.0))]
    Disconnected(io::Error),
    #[error("{}", describe(.0))]
    Failed(kube::Error),
}

impl From<kube::Error> for Interruption {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == GONE => Self::Expired,
            kube::Error::ReadEvents(error) => Self::Disconnected(error),
            other => Self::Failed(other),
        }
    }
}

impl Interruption {
    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Failed(error) if is_forbidden(error))
    }
}

/// How to read the objects where the role forbids watching them.
pub struct Polling {
    pub interval: Duration,
    /// The name of the one object that is selected. With it, the verb `get` is enough.
    pub name: Option<String>,
}

pub struct ListWatch<K> {
    pub kind: kube::Api<K>,
    pub field_selector: String,
    pub liveness: Liveness,
    /// A watch that the server ends early is resumed after a random part of this time.
    pub resume_within: Duration,
    /// Without this, a refusal is a failure like any other.
    pub polling: Option<Polling>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug> ListWatch<K> {
    /// Passes on a listing, and then every change until something interrupts it.
    pub async fn follow(
        &self,
        mut on_change: impl FnMut(Change<K>),
    ) -> Result<Infallible, Interruption> {
        loop {
            let (interruption, may_list) = match self.list().await {
                Ok(list) => {
                    let version = list.metadata.resource_version.unwrap_or_default();
                    on_change(Change::Listed(list.items));
                    let Err(interruption) = self.watch(version, &mut on_change).await;
                    (interruption, true)
                }
                Err(interruption) => (interruption, false),
            };
            match &self.polling {
                Some(Polling { interval, name }) if interruption.is_forbidden() => {
                    let name = match name {
                        _ if may_list => None,
                        Some(name) => Some(name.as_str()),
                        None => return Err(interruption),
                    };
                    self.poll(name, *interval, &mut on_change).await?;
                }
                _ => return Err(interruption),
            }
        }
    }

    async fn list(&self) -> Result<ObjectList<K>, Interruption> {
        // Listing from the API server's cache spares etcd when thousands of nodes reconnect at once.
        let options = ListParams::default().fields(&self.field_selector).match_any();
        within(self.liveness.silence_limit(), self.kind.list(&options)).await
    }

    /// Gets the object called `name`, or without a name lists the objects, until it is time to try
    /// a watch again.
    async fn poll(
        &self,
        name: Option<&str>,
        interval: Duration,
        on_change: &mut impl FnMut(Change<K>),
    ) -> Result<(), Interruption> {
        for _ in 0..POLLS_BETWEEN_ATTEMPTS {
            on_change(Change::Polled(match name {
                Some(name) => {
                    Vec::from_iter(within(REQUEST_TIMEOUT, self.kind.get_opt(name)).await?)
                }
                None => self.list().await?.items,
            }));
            sleep(jitter::around(interval)).await;
        }
        Ok(())
    }

    /// Passes on every change after `version`.
    async fn watch(
        &self,
        mut version: String,
        on_change: &mut impl FnMut(Change<K>),
    ) -> Result<Infallible, Interruption> {
        loop {
            let (started, version_before) = (Instant::now(), version.clone());
            let seconds = self.liveness.watch_seconds();
            let length = Duration::from_secs(seconds.into());
            let limit = length + self.liveness.grace;
            within(limit, self.watch_once(seconds, &mut version, on_change)).await?;
            if started.elapsed() < length {
                // A server that shuts down ends every node's watches at once.
                sleep(jitter::up_to(self.resume_within)).await;
            }
            if version == version_before {
                sleep_until(started + SHORTEST_EMPTY_WATCH).await;
            }
        }
    }

    /// Returns when the server ends the watch. `version` is where the next one must begin.
    async fn watch_once(
        &self,
        seconds: u32,
        version: &mut String,
        on_change: &mut impl FnMut(Change<K>),
    ) -> kube::Result<()> {
        let options = WatchParams::default().fields(&self.field_selector).timeout(seconds);
        let request = Request::new(self.kind.resource_url()).watch(&options, version);
        let request = request.map_err(kube::Error::BuildRequest)?;
        let client = Client::from(self.kind.clone());
        let mut events = pin!(client.request_events::<Value>(request).await?);
        while let Some(event) = events.next().await {
            match event? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    let object: K = typed(&object)?;
                    *version = object.resource_version().unwrap_or_default();
                    on_change(Change::Applied(object));
                }
                WatchEvent::Deleted(object) => {
                    let object: K = typed(&object)?;
                    *version = object.resource_version().unwrap_or_default();
                    on_change(Change::Deleted(object));
                }
                WatchEvent::Bookmark(bookmark) => *version = bookmark.metadata.resource_version,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            }
        }
        Ok(())
    }
}

/// Parses from text, as listings do. Serde compiles a kind's parser again for each other form of
/// input, and the parser of a Pod is some hundred kilobytes of code that stays in memory.
fn typed<K: DeserializeOwned>(object: &Value) -> kube::Result<K> {
    serde_json::from_str(&object.to_string()).map_err(kube::Error::SerdeError)
}

async fn within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Interruption> {
    Ok(timeout(limit, request).await.map_err(|_| Interruption::Silent(limit))??)
}
