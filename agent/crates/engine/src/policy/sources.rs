//! Reads the policy's sources, and keeps the policy current.
//!
//! A bad document is refused as a whole, and its last good version stays in force.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use npu_agent_mindcluster::host_faults::{self, ENABLE_LABEL};
use npu_agent_mindcluster::policy_documents::{
    DOCUMENTS, Document, HOST_LEVELS, NIC_MAPPING, REPEAT_OFFENDERS,
};
use npu_agent_mindcluster::{level_list, switch_faults};
use npu_agent_model::{AlarmPolicy, Input, Policy, Program, Source, Timing};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use super::overrides::PolicyOverrides;
use crate::handle::EngineHandle;
use crate::problems::ProblemKind;
use crate::text_file::{self, Contents};

const MAX_LOGGED_FIELDS: usize = 10;

/// The text of the vendor's documents, by name.
pub type Documents = BTreeMap<String, String>;

/// A document's name and the cluster's version of it, or `None` if the cluster has none. The node
/// label that allows host health arrives this way too, and is stored like a document.
pub type FromCluster = (&'static str, Option<String>);

/// Unless it has a comment, each field is the setting of the same name.
pub struct PolicyConfig {
    pub program: Program,
    pub timing: Timing,
    /// Whether the agent uses an API server.
    pub in_cluster: bool,
    pub policy_dir: PathBuf,
    pub mindcluster: bool,
    pub volcano: bool,
    pub hot_reset: bool,
    pub auto_stowing: bool,
    pub switch_eviction: bool,
    pub host_health: bool,
    pub host_eviction: bool,
    /// The `policy` section of the settings file, as it was at start.
    pub overrides: PolicyOverrides,
    pub file: Option<OverridesFile>,
}

type ParseOverrides = dyn Fn(&Contents) -> Result<PolicyOverrides> + Send + Sync;

/// The settings file, whose `policy` section is read again whenever the file changes.
pub struct OverridesFile {
    pub path: PathBuf,
    pub parse: Box<ParseOverrides>,
}

fn cluster_key(document: &Document) -> String {
    format!("cluster/{}", document.name)
}

pub struct Sources {
    config: PolicyConfig,
    /// The last good version of each document.
    pub good: watch::Sender<Documents>,
    /// Why each refused source was refused.
    refusals: BTreeMap<String, String>,
    /// What each file held when it was last applied.
    applied: BTreeMap<PathBuf, Contents>,
    /// The cluster may set milder levels for the host's alarms, and has not been read yet.
    awaits_host_levels: bool,
}

impl Sources {
    pub fn load(config: PolicyConfig, mut last_good: Documents) -> Self {
        let reads_cluster = config.in_cluster && config.mindcluster;
        last_good.retain(|key, _| match key.as_str() {
            ENABLE_LABEL => config.in_cluster && config.host_health,
            _ => reads_cluster || DOCUMENTS.iter().any(|document| document.name == key),
        });
        let mut sources = Self {
            config,
            good: watch::Sender::new(last_good),
            refusals: BTreeMap::new(),
            applied: BTreeMap::new(),
            awaits_host_levels: reads_cluster,
        };
        sources.apply_files(sources.read_files());
        sources
    }

    fn path(&self, document: &Document) -> PathBuf {
        // The vendor's image keeps this one apart from the others.
        if self.config.program == Program::DevicePlugin && document.name == NIC_MAPPING {
            return PathBuf::from("/user/mindx-dl/npu").join(NIC_MAPPING);
        }
        self.config.policy_dir.join(document.name)
    }

    fn read_files(&self) -> BTreeMap<PathBuf, Contents> {
        let documents = DOCUMENTS.iter().map(|document| self.path(document));
        let paths = documents.chain(self.config.file.as_ref().map(|file| file.path.clone()));
        paths.map(|path| (path.clone(), text_file::read(&path))).collect()
    }

    fn apply_files(&mut self, files: BTreeMap<PathBuf, Contents>) {
        for (path, contents) in files {
            if self.applied.get(&path) == Some(&contents) {
                continue;
            }
            let outcome = match DOCUMENTS.iter().find(|document| self.path(document) == path) {
                Some(document) => self.accept(document, document.name, contents.clone()),
                None => self.accept_overrides(&contents),
            };
            self.record(path.display().to_string(), outcome);
            self.applied.insert(path, contents);
        }
    }

    fn apply_from_cluster(&mut self, (name, text): FromCluster) {
        if name == HOST_LEVELS {
            self.awaits_host_levels = false;
        }
        if name == ENABLE_LABEL && text.is_some() {
            self.set_good(name, text.clone());
        }
        for document in DOCUMENTS.iter().filter(|document| document.name == name) {
            let outcome = self.accept(document, &cluster_key(document), Ok(text.clone()));
            self.record(format!("the cluster's {name}"), outcome);
        }
    }

    fn accept_overrides(&mut self, contents: &Contents) -> Result<()> {
        if let Some(file) = &self.config.file {
            self.config.overrides = (file.parse)(contents)?;
        }
        Ok(())
    }

    /// Checks a document, and keeps it under `key` if it is good.
    fn accept(&self, document: &Document, key: &str, contents: Contents) -> Result<()> {
        let text = contents.map_err(|error| anyhow!("{error}"))?;
        if let Some(text) = &text {
            let checked = document.apply(text, &mut Policy::default());
            let mut unknown = checked.map_err(|error| anyhow!("{error}"))?;
            if !unknown.is_empty() {
                unknown.truncate(MAX_LOGGED_FIELDS);
                warn!(document = key, fields = unknown.join(", "), "ignoring unknown fields");
            }
        }
        self.set_good(key, text);
        Ok(())
    }

    fn set_good(&self, key: &str, text: Option<String>) {
        self.good.send_if_modified(|good| {
            let before = match &text {
                Some(text) => good.insert(key.to_owned(), text.clone()),
                None => good.remove(key),
            };
            before != text
        });
    }

    fn record(&mut self, source: String, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.refusals.remove(&source),
            Err(error) => self.refusals.insert(source, format!("{error:#}")),
        };
    }

    pub fn policy(&self) -> Arc<Policy> {
        let (config, good) = (&self.config, self.good.borrow());
        let mut policy = Policy::default();
        policy.hot_reset = config.hot_reset;
        policy.auto_stowing = config.auto_stowing;
        policy.interfaces = level_list::default_interfaces();
        policy.alarms =
            self.alarm_policy(good.get(ENABLE_LABEL).and_then(|text| text.parse().ok()));
        // Under Volcano, ClusterD applies the rule for repeat offenders.
        if config.volcano {
            policy.repeat = None;
        }
        for document in &DOCUMENTS {
            let left_to_clusterd = config.volcano
                && document.name == REPEAT_OFFENDERS
                && !config.overrides.enables_repeat_offenders();
            let from_cluster = good.get(&cluster_key(document)).filter(|_| !left_to_clusterd);
            if let Some(text) = from_cluster.or(good.get(document.name)) {
                let mut changed = policy.clone();
                if document.apply(text, &mut changed).is_ok() {
                    policy = changed;
                }
            }
        }
        config.overrides.apply(&mut policy);
        Arc::new(policy)
    }

    /// `label_allows` is whether the node's label allows host health, once the node has been read.
    fn alarm_policy(&self, label_allows: Option<bool>) -> AlarmPolicy {
        let config = &self.config;
        let mut alarms = AlarmPolicy::default();
        alarms.levels.insert(Source::Switch, switch_faults::default_levels());
        alarms.levels.insert(Source::Host, host_faults::default_levels());
        if config.switch_eviction {
            alarms.evicting.insert(Source::Switch);
        }
        let label_known = label_allows.is_some() || !config.in_cluster;
        if !config.host_health || label_allows == Some(false) || config.program == Program::Exporter
        {
            alarms.ignored.insert(Source::Host);
        } else if config.host_eviction && !self.awaits_host_levels && label_known {
            alarms.evicting.insert(Source::Host);
        }
        alarms
    }

    /// Sends the engine each change of [`Self::policy`].
    pub async fn watch(
        mut self,
        mut cluster: mpsc::Receiver<FromCluster>,
        engine: EngineHandle,
    ) -> Result<()> {
        let problem = engine.problems.reporter(ProblemKind::Policy);
        let mut current = self.policy();
        loop {
            let refusals: Vec<_> = self
                .refusals
                .iter()
                .map(|(source, why)| {
                    format!("{source} is refused, and the last good policy stays: {why}")
                })
                .collect();
            problem.report((!refusals.is_empty()).then(|| refusals.join("; ")));
            tokio::select! {
                files = self.changed_files() => self.apply_files(files),
                Some(update) = cluster.recv() => self.apply_from_cluster(update),
            }
            let policy = self.policy();
            if policy != current {
                info!("policy changed");
                engine.send([Input::Policy(policy.clone())]).await;
                current = policy;
            }
        }
    }

    /// Returns changed files only after they have stayed the same for one poll. A file that an
    /// editor has half written may well be valid, and switch a rule off.
    async fn changed_files(&self) -> BTreeMap<PathBuf, Contents> {
        let timing = &self.config.timing;
        loop {
            sleep(timing.intervals().policy_files_check).await;
            let files = self.read_files();
            if files != self.applied {
                sleep(timing.poll_interval).await;
                if files == self.read_files() {
                    return files;
                }
            }
        }
    }
}
