//! Reads the policy's sources, and keeps the policy current.
//!
//! A bad document is refused as a whole, and its last good version stays in force.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use npu_agent_document::Warnings;
use npu_agent_mindcluster::host_faults::{self, ENABLE_LABEL};
use npu_agent_mindcluster::policy_documents::{
    DOCUMENTS, Document, HOST_LEVELS, NIC_MAPPING, REPEAT_OFFENDERS,
};
use npu_agent_mindcluster::{level_list, switch_faults};
use npu_agent_model::{AlarmPolicy, Input, LINK_DOWN, Policy, Program, Source, Timing};
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

use super::overrides::PolicyOverrides;
use crate::handle::EngineHandle;
use crate::problems::ProblemKind;
use crate::text_file::Contents;
use crate::watched_files::{self, Files, Location};

const MAX_LOGGED_FIELDS: usize = 10;
/// For each document. `check-config` prints more.
const MAX_SHOWN_WARNINGS: usize = 5;
/// The last settings file with a good `policy` section is stored with the documents, by this name.
const SETTINGS: &str = "settings";
const LAST_GOOD: &str = "the last good policy stays";
const NO_LAST_GOOD: &str = "the policy stays as it is without that file";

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
    /// Replaces the time in the built-in rule for a link that is down.
    pub link_down_timeout: Option<Duration>,
    pub policy_dir: PathBuf,
    pub mindcluster: bool,
    pub volcano: bool,
    pub hot_reset: bool,
    pub auto_stowing: bool,
    pub switch_eviction: bool,
    pub host_health: bool,
    pub host_eviction: bool,
    pub file: Option<OverridesFile>,
}

type CheckSettings = dyn Fn(&Contents) -> Result<()> + Send + Sync;

/// The settings file, whose `policy` section is read again whenever the file changes.
pub struct OverridesFile {
    pub path: PathBuf,
    /// Checks the rest of the file. Otherwise a misspelt `policy` would read as an empty section.
    pub check: Box<CheckSettings>,
}

impl PolicyConfig {
    pub fn path(&self, document: &Document) -> PathBuf {
        // The vendor's image keeps this one apart from the others.
        if self.program == Program::DevicePlugin && document.name == NIC_MAPPING {
            return PathBuf::from("/user/mindx-dl/npu").join(NIC_MAPPING);
        }
        self.policy_dir.join(document.name)
    }

    /// The settings file is first, so that it is read even if the policy directory is stuck.
    pub fn locations(&self) -> Vec<Location> {
        let settings = self.file.iter().map(|file| file.path.clone());
        let documents = DOCUMENTS.iter().map(|document| self.path(document));
        settings.chain(documents).map(Location::Own).collect()
    }
}

fn cluster_key(document: &Document) -> String {
    format!("cluster/{}", document.name)
}

pub struct Sources {
    config: PolicyConfig,
    /// The last good version of each document.
    pub good: watch::Sender<Documents>,
    /// What `status` says about each source that is refused.
    refusals: BTreeMap<String, String>,
    /// The same for each source that applies in spite of mistakes.
    warnings: BTreeMap<String, String>,
    /// What each file held when it was last applied.
    applied: Arc<Files>,
    /// The cluster may set milder levels for the host's alarms, and has not been read yet.
    awaits_host_levels: bool,
}

impl Sources {
    /// For a command, which reads the files only once.
    pub fn load(config: PolicyConfig, last_good: Documents) -> Self {
        let files = watched_files::read_once(config.locations());
        Self::new(config, last_good, Arc::new(files))
    }

    pub fn new(config: PolicyConfig, mut last_good: Documents, files: Arc<Files>) -> Self {
        let reads_cluster = config.in_cluster && config.mindcluster;
        last_good.retain(|key, _| match key.as_str() {
            ENABLE_LABEL => config.in_cluster && config.host_health,
            SETTINGS => config.file.is_some(),
            _ => reads_cluster || DOCUMENTS.iter().any(|document| document.name == key),
        });
        // An earlier release may have accepted a document that this one refuses.
        for document in &DOCUMENTS {
            last_good.retain(|key, text| {
                (key != document.name && *key != cluster_key(document))
                    || document.apply_accepted(text, &mut Policy::default()).is_ok()
            });
        }
        let mut sources = Self {
            config,
            good: watch::Sender::new(last_good),
            refusals: BTreeMap::new(),
            warnings: BTreeMap::new(),
            applied: Arc::default(),
            awaits_host_levels: reads_cluster,
        };
        sources.apply_files(files);
        sources
    }

    fn apply_files(&mut self, files: Arc<Files>) {
        for (path, contents) in files.iter() {
            if self.applied.get(path) == Some(contents) {
                continue;
            }
            let document = DOCUMENTS.iter().find(|document| self.config.path(document) == *path);
            let (key, outcome) = match (document, &self.config.file) {
                (Some(document), _) => {
                    (document.name, self.accept(document, document.name, contents.clone()))
                }
                (None, Some(file)) if file.path == *path => {
                    (SETTINGS, self.accept_overrides(file, contents))
                }
                (None, _) => continue,
            };
            let fallback =
                if self.good.borrow().contains_key(key) { LAST_GOOD } else { NO_LAST_GOOD };
            self.record(path.display().to_string(), outcome, fallback);
        }
        self.applied = files;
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
            self.record(format!("the cluster's {name}"), outcome, LAST_GOOD);
        }
    }

    fn accept_overrides(&self, file: &OverridesFile, contents: &Contents) -> Result<Warnings> {
        (file.check)(contents)?;
        let text = contents.clone().map_err(|error| anyhow!("{error}"))?;
        let mut warnings = Warnings::default();
        let overrides = PolicyOverrides::parse(text.as_deref().unwrap_or_default(), &mut warnings)?;
        self.set_good(SETTINGS, text.filter(|_| overrides != PolicyOverrides::default()));
        Ok(warnings)
    }

    /// Checks a document, and keeps it under `key` if it is good.
    fn accept(&self, document: &Document, key: &str, contents: Contents) -> Result<Warnings> {
        let text = contents.map_err(|error| anyhow!("{error}"))?;
        let warnings = match &text {
            Some(text) => document.apply(text, &mut Policy::default())?,
            None => Warnings::default(),
        };
        let unknown = warnings.unknown_keys();
        if !unknown.is_empty() {
            let fields = unknown[..unknown.len().min(MAX_LOGGED_FIELDS)].join(", ");
            warn!(document = key, fields, "ignoring unknown fields");
        }
        self.set_good(key, text);
        Ok(warnings)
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

    /// `fallback` says what applies if the source is refused.
    fn record(&mut self, source: String, outcome: Result<Warnings>, fallback: &str) {
        self.refusals.remove(&source);
        self.warnings.remove(&source);
        match outcome {
            Ok(warnings) if warnings.is_empty() => {}
            Ok(warnings) => {
                let shown = warnings.messages(MAX_SHOWN_WARNINGS).join("; ");
                let text = format!("{source} is accepted, with warnings: {shown}");
                self.warnings.insert(source, text);
            }
            Err(error) => {
                let text = format!("{source} is refused, and {fallback}: {error:#}");
                self.refusals.insert(source, text);
            }
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        let (config, good) = (&self.config, self.good.borrow());
        let overrides = good
            .get(SETTINGS)
            .and_then(|text| PolicyOverrides::parse(text, &mut Warnings::default()).ok())
            .unwrap_or_default();
        let mut policy = Policy {
            hot_reset: config.hot_reset,
            auto_stowing: config.auto_stowing,
            interfaces: level_list::default_interfaces(),
            alarms: self.alarm_policy(good.get(ENABLE_LABEL).and_then(|text| text.parse().ok())),
            ..Policy::default()
        };
        if let Some(rule) = policy.duration.get_mut(&LINK_DOWN) {
            rule.timeout = config.link_down_timeout.unwrap_or(rule.timeout);
        }
        // Under Volcano, ClusterD applies the rule for repeat offenders.
        if config.volcano {
            policy.repeat = None;
        }
        for document in &DOCUMENTS {
            let left_to_clusterd = config.volcano
                && document.name == REPEAT_OFFENDERS
                && !overrides.enables_repeat_offenders();
            let from_cluster = good.get(&cluster_key(document)).filter(|_| !left_to_clusterd);
            if let Some(text) = from_cluster.or(good.get(document.name)) {
                let mut changed = policy.clone();
                if document.apply_accepted(text, &mut changed).is_ok() {
                    policy = changed;
                }
            }
        }
        overrides.apply(&mut policy);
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
        mut files: watch::Receiver<Arc<Files>>,
        mut cluster: mpsc::Receiver<FromCluster>,
        engine: EngineHandle,
    ) -> Result<()> {
        let refused = engine.problems.reporter(ProblemKind::Policy);
        let warned = engine.problems.reporter(ProblemKind::PolicyWarnings);
        let mut current = self.policy();
        loop {
            refused.report(joined(&self.refusals));
            warned.report(joined(&self.warnings));
            tokio::select! {
                changed = files.changed() => {
                    changed?;
                    self.apply_files(files.borrow_and_update().clone());
                }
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
}

fn joined(texts: &BTreeMap<String, String>) -> Option<String> {
    let texts: Vec<_> = texts.values().map(String::as_str).collect();
    (!texts.is_empty()).then(|| texts.join("; "))
}
