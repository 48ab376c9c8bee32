//! The parts of a bundle, their order and their deadlines.
//!
//! They are collected one by one, which keeps the memory small. Those that call the driver come
//! last, since they are the ones that hang.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use humantime::format_duration;
use npu_agent_api::Access;
use npu_agent_engine::policy::Sources;
use npu_agent_engine::store::peek;
use npu_agent_history::{Query, Report};
use npu_agent_model::BackendKind;
use npu_agent_probe::survey::{Depth, survey};
use npu_agent_telemetry::status::{Status, table};
use npu_hal::Host;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use super::agent_facts::{ChipFacts, Facts};
use super::archive::{Archive, Bundle, Item, Part};
use super::driver_access::DriverAccess;
use super::files::{self, Places};
use super::transcript::{self, Tools};
use super::{faultdiag, kernel, logs, policy_text, settings_text};
use crate::admin::{self, Request};
use crate::cli::history::render;
use crate::config::Settings;
use crate::doctor;

/// For a part that reads files or asks the agent.
const PART_LIMIT: Duration = Duration::from_secs(10);
/// What `doctor` may need beyond its two rounds of `answer-timeout`.
const DOCTOR_GRACE: Duration = Duration::from_secs(10);
/// For each chip. The history's own files, which are copied too, have the rest.
const HISTORY_ENTRIES: usize = 500;
const HISTORY_RECORDINGS: usize = 20;

/// The time by which the whole bundle must be collected.
#[derive(Clone, Copy)]
pub struct Deadline(Instant);

impl Deadline {
    /// Gives up on `work` after `limit`, or at the deadline if that is sooner.
    pub async fn within<T>(self, limit: Duration, work: impl Future<Output = T>) -> Result<T> {
        const OUT_OF_TIME: &str = "the bundle's --timeout has passed";
        let left = self.0.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), OUT_OF_TIME);
        timeout(limit.min(left), work).await.map_err(|_| {
            if left < limit {
                anyhow!(OUT_OF_TIME)
            } else {
                anyhow!("no answer within {}", format_duration(limit))
            }
        })
    }

    /// For work that may block for ever, as on a dead mount. Its thread is then left behind.
    pub async fn blocking<T: Send + 'static>(
        self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.within(PART_LIMIT, async { spawn_blocking(work).await }).await??
    }

    pub async fn ask<T: DeserializeOwned + Send + 'static>(
        self,
        socket: PathBuf,
        request: Request,
    ) -> Result<T> {
        self.blocking(move || admin::ask(&socket, &request)).await
    }

    pub fn has_passed(self) -> bool {
        Instant::now() >= self.0
    }
}

struct Collector {
    settings: Arc<Settings>,
    deadline: Deadline,
    archive: Archive,
    /// The agent's socket, if it answers there.
    agent: Option<PathBuf>,
}

/// `mistake` is what is wrong with the settings, which are then the defaults and the file's paths.
pub async fn collect(
    settings: Settings,
    mistake: Option<anyhow::Error>,
    places: Places,
    limit: Duration,
) -> Result<Bundle> {
    let mut collector = Collector {
        settings: Arc::new(settings),
        deadline: Deadline(Instant::now() + limit),
        archive: Archive::new(),
        agent: None,
    };
    if let Some(mistake) = mistake {
        collector.archive.note_missing("settings", mistake.context("the defaults were used"));
    }
    let host = collector.describe_host().await;
    collector.status().await?;
    let facts = collector.facts().await;
    let places = match &facts {
        Some(facts) => facts.places.clone(),
        None => collector.places_without_agent(places).await,
    };
    collector.configuration(facts.as_ref(), &places).await?;
    let history = collector.history(&places).await?;
    collector.logs(facts.as_ref()).await?;

    let mut access = DriverAccess {
        settings: collector.settings.clone(),
        agent: collector.agent.clone(),
        state_dir: places.state_dir,
        deadline: collector.deadline,
    };
    collector.doctor(&mut access).await?;
    let chips = match facts {
        Some(facts) if !facts.chips.is_empty() => facts.chips,
        _ => collector.list_chips(&mut access).await,
    };
    collector.vendor_files(&chips, &history, &mut access).await?;
    collector.archive.finish(host)
}

impl Collector {
    async fn part(
        &mut self,
        name: &'static str,
        work: impl FnOnce(&Settings) -> Result<Part> + Send + 'static,
    ) -> Result<()> {
        let settings = self.settings.clone();
        let part = self.deadline.blocking(move || work(&settings)).await;
        Ok(self.archive.add(name, part)?)
    }

    async fn describe_host(&self) -> Value {
        let (host, node) = (Host::new(&self.settings.host_root), self.settings.node_name.clone());
        let describe = move || {
            let kernel = host.read("/proc/sys/kernel/osrelease");
            let release = host.read("/etc/os-release").unwrap_or_default();
            let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
            Ok(json!({
                "node": node,
                "architecture": std::env::consts::ARCH,
                "kernel": kernel.as_deref().map(str::trim),
                "system": system.map(|name| name.trim_matches('"')),
            }))
        };
        self.deadline.blocking(describe).await.unwrap_or_default()
    }

    async fn status(&mut self) -> Result<()> {
        let socket = self.settings.admin_socket.clone();
        let status = self.deadline.ask::<Status>(socket.clone(), Request::Status).await;
        self.agent = status.is_ok().then_some(socket);
        let part = status.and_then(|mut status| {
            // The test is the operator's own program, and may print anything.
            for test in status.chips.iter_mut().filter_map(|chip| chip.last_test.as_mut()) {
                test.output.clear();
            }
            let text = Item::text("status.txt", &table::render(&status));
            Ok(Part::of([text, Item::json("status.json", &status)?]))
        });
        Ok(self.archive.add("status", part)?)
    }

    async fn facts(&mut self) -> Option<Facts> {
        let facts = self.deadline.ask(self.agent.clone()?, Request::Facts).await;
        facts.map_err(|why| self.archive.note_missing("agent", why)).ok()
    }

    /// A drop-in that has stopped has left no socket to tell it by, but only its state.
    async fn places_without_agent(&self, places: Places) -> Places {
        let (usual, drop_in) = (places.state_dir.clone(), self.settings.drop_in_dir());
        let find = move || Ok((!usual.exists() && peek(&drop_in).is_some()).then_some(drop_in));
        match self.deadline.blocking(find).await {
            Ok(Some(state_dir)) => Places { state_dir, ..places },
            _ => places,
        }
    }

    async fn configuration(&mut self, facts: Option<&Facts>, places: &Places) -> Result<()> {
        let listing = facts.map_or_else(|| self.settings.listing(), |facts| facts.settings.clone());
        let in_force = Item::text("settings/in-force.txt", &settings_text::render(&listing));
        self.archive.add("settings", Ok(Part::of([in_force])))?;
        let file = places.settings_file.clone();
        self.part("settings", move |_| files::settings_file(file, &listing)).await?;

        let (of_agent, state_dir) =
            (facts.map(|facts| facts.policy.clone()), places.state_dir.clone());
        self.part("policy", move |settings| {
            let text = of_agent.unwrap_or_else(|| {
                let last_good = peek(&state_dir).map(|file| file.policy).unwrap_or_default();
                policy_text::render(&Sources::load(settings.policy_config(), last_good).policy())
            });
            Ok(Part::of([Item::text("policy/in-force.txt", &text)]))
        })
        .await?;
        let Places { policy_dir, state_dir, .. } = places.clone();
        self.part("policy", move |_| Ok(files::policy_files(&policy_dir))).await?;
        self.part("state", move |_| files::state(&state_dir)).await
    }

    async fn history(&mut self, places: &Places) -> Result<Report> {
        let directory = places.state_dir.join(npu_agent_history::DIRECTORY);
        let query =
            Query { limit: HISTORY_ENTRIES, recordings: HISTORY_RECORDINGS, ..Query::default() };
        let report = match self.agent.clone() {
            Some(socket) => self.deadline.ask(socket, Request::History(query)).await,
            None => {
                let directory = directory.clone();
                let read = move || Ok(npu_agent_history::read_directory(&directory, &query)?);
                self.deadline.blocking(read).await
            }
        };
        let report: Report = match report {
            Ok(report) => {
                let text = Item::text("history/history.txt", &render(&report));
                let json = Item::json("history/history.json", &report);
                self.archive.add("history", json.map(|json| Part::of([text, json])))?;
                report
            }
            Err(why) => {
                self.archive.note_missing("history", why);
                Report::default()
            }
        };
        self.part("history", move |_| files::history_files(&directory)).await?;
        Ok(report)
    }

    async fn logs(&mut self, facts: Option<&Facts>) -> Result<()> {
        let recent = facts.map(|facts| Item::text("logs/recent.log", &facts.log));
        self.archive.add("logs", Ok(Part::of(Vec::from_iter(recent))))?;
        let host = Host::new(&self.settings.host_root);
        let of_pods = self.deadline.blocking({
            let host = host.clone();
            move || Ok(logs::of_pods(&host))
        });
        let stored = match of_pods.await {
            Ok(part) if part.items.is_empty() && part.gaps.is_empty() => {
                let journal = self.deadline.within(PART_LIMIT, logs::journal(host, self.deadline));
                journal.await.flatten().context("no pod's log was found, and no journal")
            }
            found => found,
        };
        self.archive.add("logs", stored)?;
        self.part("kernel", |settings| kernel::messages(&Host::new(&settings.host_root))).await
    }

    async fn doctor(&mut self, access: &mut DriverAccess) -> Result<()> {
        let refusal = access.check().await.err();
        if let Some(why) = &refusal {
            self.archive.note_missing("doctor", format!("the driver was not checked: {why:#}"));
        }
        let settings = Settings::clone(&self.settings);
        let limit = 2 * settings.answer_timeout + DOCTOR_GRACE;
        let examine = move || {
            let report = match refusal {
                None => doctor::examine(settings, Access::default()),
                Some(_) => doctor::examine_without_driver(settings, Access::default()),
            };
            let text = Item::text("doctor.txt", &report.text());
            anyhow::Ok(Part::of([text, Item::json("doctor.json", &report)?]))
        };
        let part = self.deadline.within(limit, async { spawn_blocking(examine).await? }).await;
        Ok(self.archive.add("doctor", part.flatten())?)
    }

    /// The transcript's gaps say why, if this finds none.
    async fn list_chips(&self, access: &mut DriverAccess) -> Vec<ChipFacts> {
        let config = self.settings.driver_config();
        if !config.drivers.contains(&BackendKind::Ascend) || access.check().await.is_err() {
            return Vec::new();
        }
        let limit = self.settings.answer_timeout;
        let listing = survey(BackendKind::Ascend, &config, Depth::Chips, limit);
        let survey = self.deadline.within(limit + DOCTOR_GRACE, listing).await.unwrap_or_default();
        let chips = survey.chips.into_iter();
        chips.map(|chip| ChipFacts { device: chip.device, recent: Vec::new() }).collect()
    }

    async fn vendor_files(
        &mut self,
        chips: &[ChipFacts],
        history: &Report,
        access: &mut DriverAccess,
    ) -> Result<()> {
        let settings = self.settings.clone();
        let mut transcript = match self.deadline.blocking(move || Tools::find(&settings)).await {
            Ok(tools) => transcript::record(&tools, chips, access).await,
            Err(why) => {
                self.archive.note_missing("vendor-tools", why);
                transcript::Transcript::default()
            }
        };
        let gaps = std::mem::take(&mut transcript.gaps);
        let items = faultdiag::transcripts(&transcript, SystemTime::now()).into();
        self.archive.add("vendor-tools", Ok(Part { items, gaps }))?;
        let mut items = faultdiag::readings(chips, history);
        items.push(faultdiag::plugin_log(history));
        Ok(self.archive.add("history", Ok(Part::of(items)))?)
    }
}
