//! Keeps the writer's copy of the device-info ConfigMap current.
//!
//! Volcano schedules by the ConfigMap, so under Volcano a watch shows any damage at once. Otherwise
//! the node saves that watch, and reads the ConfigMap from time to time. No edit is lost that way:
//! a write from an outdated copy is refused, and the ConfigMap is then read again.

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use npu_agent_api::{Changes, GATHER, jitter, watch};
use npu_agent_mindcluster::device_info::NAMESPACE;
use npu_agent_mindcluster::separations;
use tokio::time::{Instant, sleep, sleep_until};

use crate::context::Context;

const READ: &str = "read the device info";

pub struct DeviceInfoCopy {
    /// The ConfigMap as it was last read, watched or written.
    current: Option<ConfigMap>,
    source: Source,
    changes: Changes,
    context: Context,
    name: String,
}

enum Source {
    Watch(watch::One<ConfigMap>),
    /// The copy is missing or known to be outdated, so nothing can be written before a read.
    ReadNow,
    ReadAt(Instant),
}

/// How far the copy can be trusted.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// A watch keeps it current, or it has just been read.
    Current,
    /// Someone may have changed the ConfigMap since.
    Assumed,
    Unusable,
}

impl DeviceInfoCopy {
    /// Under Volcano, this waits for the watch's first listing.
    pub async fn new(context: &Context, name: &str) -> Result<Self> {
        let changes = context.api.changes();
        let (current, source) = if context.config.volcano {
            let mut watch = context.watch_config_map("watch the device info", NAMESPACE, name);
            (watch.next().await?, Source::Watch(watch))
        } else {
            (None, Source::ReadNow)
        };
        Ok(Self { current, source, changes, context: context.clone(), name: name.to_owned() })
    }

    pub fn current(&self) -> Option<&ConfigMap> {
        self.current.as_ref()
    }

    /// Takes the watch's latest version, or reads the ConfigMap if that is due.
    pub async fn refresh(&mut self) -> Freshness {
        let if_read_fails = match &mut self.source {
            Source::Watch(watch) => {
                watch.refresh(&mut self.current);
                return Freshness::Current;
            }
            Source::ReadAt(time) if Instant::now() < *time => return Freshness::Assumed,
            Source::ReadAt(_) => Freshness::Assumed,
            Source::ReadNow => Freshness::Unusable,
        };
        // The API server's cache could show a version from before the agent's last write.
        match self.context.fetch(READ, self.context.config_maps(NAMESPACE), &self.name).await {
            Ok(map) => {
                self.replace(map);
                return Freshness::Current;
            }
            Err(_) if if_read_fails == Freshness::Assumed => self.schedule_read(),
            Err(_) => {}
        }
        if_read_fails
    }

    /// Takes a version that the API server has just returned.
    pub fn replace(&mut self, map: Option<ConfigMap>) {
        self.current = map;
        if !matches!(self.source, Source::Watch(_)) {
            self.context.api.not_needed(READ);
            self.schedule_read();
        }
    }

    /// The API server has refused a write because the copy is outdated.
    pub fn mark_outdated(&mut self) {
        if !matches!(self.source, Source::Watch(_)) {
            self.source = Source::ReadNow;
        }
    }

    /// An operator releases a separated chip by editing the ConfigMap, and waits for the effect.
    fn schedule_read(&mut self) {
        let data = self.current.as_ref().and_then(|map| map.data.as_ref());
        let separated = data.and_then(|data| data.get(separations::LIST));
        let delay = if separated.is_some_and(|chips| !chips.is_empty()) {
            jitter::around(self.context.object_poll())
        } else {
            jitter::just_under(self.context.config.timing.intervals().rare_device_info_poll)
        };
        self.source = Source::ReadAt(Instant::now() + delay);
    }

    /// Returns shortly after the ConfigMap, the snapshot or the pods have changed, or a read is due.
    pub async fn wait_for_change(&mut self) -> Result<()> {
        let map_may_differ = async {
            match &mut self.source {
                Source::Watch(watch) => watch.update(&mut self.current).await?,
                Source::ReadAt(time) => sleep_until(*time).await,
                Source::ReadNow => {}
            }
            anyhow::Ok(())
        };
        tokio::select! {
            changed = self.changes.next() => changed?,
            changed = map_may_differ => changed?,
        }
        sleep(GATHER).await;
        Ok(())
    }
}
