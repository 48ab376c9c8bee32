//! Puts the policy together from its sources, and keeps it current.
//!
//! A document that is bad is refused whole, and its last good version stays in force.

pub mod explain;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::config::{PolicyOverrides, Program, Settings};
use npu_agent_model::{AlarmPolicy, Input, Policy, Source};
use crate::engine::EngineHandle;
use npu_agent_mindcluster::host_faults::{self, ENABLE_LABEL};
use npu_agent_mindcluster::policy_documents::{
    DOCUMENTS, Document, HOST_LEVELS, NIC_MAPPING, REPEAT_OFFENDERS,
};
use npu_agent_mindcluster::{level_list, switch_faults};
use crate::text_file::{self, Contents};
use crate::reader::{ProblemKind, NodeReader};

/// The text of the vendor's documents, by name.
pub type Documents = BTreeMap<String, String>;

/// The cluster's version of a document, by its name, or `None` if it has none. Whether the
/// node's label allows host health comes this way too, and is remembered like a document.
pub type FromCluster = (&'static str, Option<String>);

fn cluster_key(document: &Document) -> String {
    format!("cluster/{}", document.name)
}

pub struct Sources {
    settings: Settings,
    overrides: PolicyOverrides,
    pub good: watch::Sender<Documents>,
    /// By source.
    refusals: BTreeMap<String, String>,
    /// What each file held when it was last taken.
    taken: BTreeMap<PathBuf, Contents>,
    /// The cluster may have milder levels for the host's alarms, and has not been heard yet.
    awaits_host_levels: bool,
}

impl Sources {
    pub fn load(settings: &Settings, mut last_good: Documents) -> Self {
        let in_cluster = settings.node_name.is_some();
        last_good.retain(|key, _| match key.as_str() {
            ENABLE_LABEL => in_cluster && settings.host_health,
            _ => in_cluster && settings.mindcluster || DOCUMENTS.iter().any(|it| it.name == key),
        });
        let mut sources = Self {
            settings: settings.clone(),
            overrides: settings.policy.clone(),
            good: watch::Sender::new(last_good),
            refusals: BTreeMap::new(),
            taken: BTreeMap::new(),
            awaits_host_levels: in_cluster && settings.mindcluster,
        };
        sources.take(sources.read_files());
        sources
    }

    fn path(&self, document: &Document) -> PathBuf {
        // The vendor's image keeps this one apart from the others.
        if self.settings.program == Program::DevicePlugin && document.name == NIC_MAPPING {
            return PathBuf::from("/user/mindx-dl/npu").join(NIC_MAPPING);
        }
        self.settings.policy_dir.join(document.name)
    }

    fn read_files(&self) -> BTreeMap<PathBuf, Contents> {
        let documents = DOCUMENTS.iter().map(|document| self.path(document));
        let paths = documents.chain(self.settings.file.as_ref().map(|file| file.path().to_owned()));
        paths.map(|path| (path.clone(), text_file::read(&path))).collect()
    }

    fn take(&mut self, files: BTreeMap<PathBuf, Contents>) {
        for (path, contents) in files {
            if self.taken.get(&path) == Some(&contents) {
                continue;
            }
            let document = DOCUMENTS.iter().find(|it| self.path(it) == path);
            let accepted = match (document, &self.settings.file) {
                (Some(document), _) => self.accept(document, document.name, contents.clone()),
                (None, Some(file)) => {
                    let parsed = file.parse(&contents).map_err(|error| format!("{error:#}"));
                    parsed.map(|file| self.overrides = file.policy.unwrap_or_default())
                }
                (None, None) => Ok(()),
            };
            self.record(path.display().to_string(), accepted);
            self.taken.insert(path, contents);
        }
    }

    fn accept(&self, document: &Document, key: &str, contents: Contents) -> Result<(), String> {
        let text = contents?;
        let unknown =
            text.as_ref().map(|text| document.apply(text, &mut Policy::default())).transpose()?;
        if let Some(unknown) = unknown.filter(|fields| !fields.is_empty()) {
            warn!(
                document = key,
                fields = unknown[..unknown.len().min(10)].join(", "),
                "ignoring unknown fields"
            );
        }
        self.good.send_if_modified(|good| match text {
            Some(text) => good.insert(key.to_owned(), text.clone()) != Some(text),
            None => good.remove(key).is_some(),
        });
        Ok(())
    }

    fn record(&mut self, source: String, accepted: Result<(), String>) {
        match accepted {
            Ok(()) => self.refusals.remove(&source),
            Err(why) => self.refusals.insert(source, why),
        };
    }

    pub fn policy(&self) -> Arc<Policy> {
        let mut policy = Policy::default();
        policy.hot_reset = self.settings.hot_reset;
        policy.auto_stowing = self.settings.auto_stowing;
        policy.alarms.levels.insert(Source::Switch, switch_faults::default_levels());
        policy.alarms.evicting.extend(self.settings.switch_eviction.then_some(Source::Switch));
        policy.interfaces = level_list::default_interfaces();
        // ClusterD applies this rule itself.
        policy.repeat = policy.repeat.filter(|_| !self.settings.volcano);
        let good = self.good.borrow();
        self.watch_host(good.get(ENABLE_LABEL).and_then(|it| it.parse().ok()), &mut policy.alarms);
        for document in &DOCUMENTS {
            let mut changed = policy.clone();
            let ours_to_apply = !(self.settings.volcano && document.name == REPEAT_OFFENDERS)
                || self.overrides.enables_repeat_offenders();
            let text = good
                .get(&cluster_key(document))
                .filter(|_| ours_to_apply)
                .or(good.get(document.name));
            if text.is_some_and(|text| document.apply(text, &mut changed).is_ok()) {
                policy = changed;
            }
        }
        self.overrides.apply(&mut policy);
        Arc::new(policy)
    }

    /// `allowed` is what the node's label says, once the node has been seen.
    fn watch_host(&self, allowed: Option<bool>, alarms: &mut AlarmPolicy) {
        let Settings { host_health, host_eviction, node_name, program, .. } = &self.settings;
        alarms.levels.insert(Source::Host, host_faults::default_levels());
        if !host_health || allowed == Some(false) || *program == Program::Exporter {
            alarms.ignored.insert(Source::Host);
        } else if *host_eviction
            && !self.awaits_host_levels
            && (allowed.is_some() || node_name.is_none())
        {
            alarms.evicting.insert(Source::Host);
        }
    }

    pub async fn follow(
        mut self,
        mut cluster: mpsc::Receiver<FromCluster>,
        engine: EngineHandle,
        reader: NodeReader,
    ) -> Result<()> {
        loop {
            let policy = self.policy();
            if policy != *reader.policy.borrow() {
                info!("policy changed");
                engine.send([Input::Policy(policy.clone())]).await;
                reader.policy.send_replace(policy);
            }
            let refusals = self.refusals.iter().map(|(source, why)| {
                format!("{source} is refused, and the last good policy stays: {why}")
            });
            reader.notice(ProblemKind::Policy, refusals.reduce(|all, next| all + "; " + &next));
            tokio::select! {
                files = self.changed_files() => self.take(files),
                Some((name, text)) = cluster.recv() => {
                    self.awaits_host_levels &= name != HOST_LEVELS;
                    if let (ENABLE_LABEL, Some(allowed)) = (name, &text) {
                        self.good.send_if_modified(|good| {
                            good.insert(name.to_owned(), allowed.clone()).as_ref() != Some(allowed)
                        });
                    }
                    for document in DOCUMENTS.iter().filter(|document| document.name == name) {
                        let accepted = self.accept(document, &cluster_key(document), Ok(text.clone()));
                        self.record(format!("the cluster's {name}"), accepted);
                    }
                }
            }
        }
    }

    /// Files count only once they have stayed the same for a poll: one that an editor has half
    /// written may well be valid, and mean "off".
    async fn changed_files(&self) -> BTreeMap<PathBuf, Contents> {
        loop {
            sleep(self.settings.poll_interval * 5).await;
            let files = self.read_files();
            if files != self.taken {
                sleep(self.settings.poll_interval).await;
                if files == self.read_files() {
                    return files;
                }
            }
        }
    }
}
