//! Which groups of metrics are on: the `metric-groups` setting, and below it the vendor's file,
//! which may change while the agent runs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use npu_agent_engine::watched_files::{self, Files, Location};
use npu_agent_engine::{ProblemKind, Problems};
use npu_agent_model::{Rate, Rates};
use tokio::sync::watch;
use tracing::info;

use super::metrics_file::{self, NAME};
use super::settings::Settings;

const ON_HOST: &str = "/user/mind-cluster/npu-exporter-config/metricConfiguration.json";
/// `check-config` prints more.
const MAX_SHOWN_WARNINGS: usize = 5;

pub struct MetricChoice {
    /// The file in the policy directory, or else the one where the vendor's exporter had it.
    pub locations: [Location; 2],
    setting: Rates,
    /// The interval of every group that is on, whatever else is chosen.
    update_time: Option<Duration>,
    /// What the last good file chose.
    from_file: Rates,
}

impl MetricChoice {
    pub fn of(settings: &Settings) -> Self {
        let own = Location::Own(settings.policy_dir.join(NAME));
        let on_host = Location::OnHost { root: settings.host_root.clone(), path: ON_HOST };
        Self {
            locations: [own, on_host],
            setting: settings.metric_groups,
            update_time: settings.vendor_flags.update_time,
            from_file: Rates::USUAL,
        }
    }

    /// Takes the choice from the file, if it is good. Returns what is wrong with it.
    pub fn read(&mut self, files: &Files) -> Option<String> {
        for path in self.locations.iter().map(Location::path) {
            let parsed = match files.get(&path)? {
                Ok(None) => continue,
                Ok(Some(text)) => metrics_file::parse(text).map_err(|mistake| mistake.to_string()),
                Err(why) => Err(why.clone()),
            };
            let path = path.display();
            return match parsed {
                Ok((rates, warnings)) => {
                    self.from_file = rates;
                    let messages = warnings.messages(MAX_SHOWN_WARNINGS).join("; ");
                    (!warnings.is_empty()).then(|| format!("{path} is in force, but: {messages}"))
                }
                Err(why) => Some(format!("{path} is ignored: {why}; the metrics stay as they are")),
            };
        }
        self.from_file = Rates::USUAL;
        None
    }

    pub fn rates(&self) -> Rates {
        let chosen = self.setting.or(self.from_file);
        Rates::from_fn(|group| match chosen.of(group) {
            Rate::Off => Rate::Off,
            rate => self.update_time.map_or(rate, Rate::Every),
        })
    }

    /// For a command that reads the file once.
    pub fn read_once(mut self) -> Rates {
        self.read(&watched_files::read_once(self.locations.clone()));
        self.rates()
    }

    /// Publishes each change of the choice to `rates`.
    pub async fn watch(
        mut self,
        mut files: watch::Receiver<Arc<Files>>,
        rates: watch::Sender<Rates>,
        problems: Problems,
    ) -> Result<()> {
        let problem = problems.reporter(ProblemKind::MetricGroups);
        loop {
            let current = files.borrow_and_update().clone();
            problem.report(self.read(&current));
            if *rates.borrow() != self.rates() {
                info!("the choice of metrics has changed");
                rates.send_replace(self.rates());
            }
            files.changed().await?;
        }
    }
}
