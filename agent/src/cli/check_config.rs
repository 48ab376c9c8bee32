//! `npu-agent check-config`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use npu_agent_document::Warnings;
use npu_agent_engine::policy::PolicyOverrides;
use npu_agent_engine::text_file::{self, Contents};
use npu_agent_engine::watched_files::{self, Location};
use npu_agent_mindcluster::policy_documents::{DOCUMENTS, Document};
use npu_agent_model::{Policy, printable};

use super::output::print;
use crate::config::{MetricChoice, Origin, Overrides, Settings, SettingsFile, metrics_file};

#[derive(clap::Args)]
pub struct Options {
    /// Check only this file. Its name says which of the vendor's it is; any other is a settings file.
    #[arg(value_name = "FILE")]
    only: Option<PathBuf>,
    #[command(flatten)]
    file: SettingsFile,
    #[command(flatten, next_help_heading = "Settings, as for `run`")]
    flags: Box<Overrides>,
}

#[derive(Clone, Copy)]
enum VendorFile {
    Policy(&'static Document),
    Metrics,
}

impl VendorFile {
    /// A copy such as `faultCode.new.json` counts too.
    fn of(path: &Path) -> Option<Self> {
        let file_name = path.file_name()?.to_string_lossy().to_lowercase();
        let policies = DOCUMENTS.iter().map(|document| (document.name, Self::Policy(document)));
        let kinds = policies.chain([(metrics_file::NAME, Self::Metrics)]);
        let matching = kinds.filter(|(name, _)| {
            let stem = name.split_once('.').map_or(*name, |(stem, _)| stem);
            file_name.contains(&stem.to_lowercase())
        });
        // `SwitchFaultCode` contains `faultCode`.
        matching.max_by_key(|(name, _)| name.len()).map(|(_, kind)| kind)
    }

    fn check(self, contents: &Contents) -> Result<Warnings> {
        let text = contents.as_ref().map_err(|why| anyhow!("{why}"))?;
        let text = text.as_ref().ok_or_else(|| anyhow!("No such file"))?;
        match self {
            Self::Policy(document) => Ok(document.apply(text, &mut Policy::default())?),
            Self::Metrics => Ok(metrics_file::parse(text).map(|(_, warnings)| warnings)?),
        }
    }
}

#[derive(Default)]
struct Report {
    text: String,
    refused: usize,
}

impl Report {
    fn line(&mut self, path: &Path, message: &str) {
        self.text += &printable(&format!("{}: {message}", path.display()));
        self.text.push('\n');
    }

    fn add(&mut self, path: &Path, outcome: Result<Warnings>) {
        match outcome {
            Ok(warnings) => {
                for warning in warnings.messages(usize::MAX) {
                    self.line(path, &format!("warning: {warning}"));
                }
                self.line(path, "ok");
            }
            Err(error) => {
                self.refused += 1;
                self.line(path, &format!("refused: {error:#}"));
            }
        }
    }

    fn check_settings(&mut self, file: &SettingsFile, flags: Overrides, contents: &Contents) {
        let outcome = check_settings(file, flags, contents);
        if outcome.is_ok() && *contents == Ok(None) {
            self.line(file.path(), "absent, so the defaults apply");
        } else {
            self.add(file.path(), outcome);
        }
    }

    fn check_vendor_files(&mut self, settings: &Settings) {
        let config = settings.policy_config();
        let policies = DOCUMENTS.iter().map(|document| Location::Own(config.path(document)));
        let files = watched_files::read_once(policies.chain(MetricChoice::of(settings).locations));
        let mut found_any = false;
        for (path, contents) in files.iter().filter(|(_, contents)| **contents != Ok(None)) {
            if let Some(kind) = VendorFile::of(path) {
                self.add(path, kind.check(contents));
                found_any = true;
            }
        }
        if !found_any {
            self.line(&settings.policy_dir, "no policy files, so the defaults apply");
        }
    }
}

fn check_settings(file: &SettingsFile, flags: Overrides, contents: &Contents) -> Result<Warnings> {
    // The check may run away from the node, so it assumes that the agent will have `NODE_NAME`.
    let defaults = Overrides { node_name: Some(Some("node".to_owned())), ..Overrides::default() };
    let origin = Origin { file: file.clone(), flags, from_file: file.parse(contents)?, defaults };
    origin.resolve()?.tls_config().check()?;
    let mut warnings = Warnings::default();
    if let Ok(Some(text)) = contents {
        PolicyOverrides::parse(text, &mut warnings)?;
    }
    Ok(warnings)
}

pub fn run(Options { only, file, flags }: Options) -> Result<()> {
    let mut report = Report::default();
    if let Some(path) = only {
        let contents = text_file::read_or_give_up(&path);
        match VendorFile::of(&path) {
            Some(kind) => report.add(&path, kind.check(&contents)),
            None => report.check_settings(&SettingsFile::at(path), *flags, &contents),
        }
    } else {
        let contents = text_file::read_or_give_up(file.path());
        let (policy_dir, host_root) = (flags.policy_dir.clone(), flags.host_root.clone());
        let paths = Overrides { policy_dir, host_root, ..Overrides::default() };
        report.check_settings(&file, *flags, &contents);
        report.check_vendor_files(&Settings::paths_only(paths, &contents)?);
    }
    let printed = print(&report.text);
    // A closed pipe counts as success, so a refusal must be reported first.
    ensure!(report.refused == 0, "{} of the files would be refused", report.refused);
    printed
}
