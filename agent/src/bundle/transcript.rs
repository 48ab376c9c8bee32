//! Runs the vendor's tools, and keeps what they print.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use npu_agent_model::BackendKind;
use npu_agent_probe::survey::ascend_library_path;
use npu_hal::{Device, Host};
use npu_hal_mock::Machine;
use tokio::process::Command;

use super::agent_facts::ChipFacts;
use super::driver_access::DriverAccess;
use super::files::read_end;
use super::program;
use super::queries::{self, Tool};
use crate::config::{BackendChoice, Settings};

const VERSION_FILES: [&str; 2] =
    ["/usr/local/Ascend/driver/version.info", "/usr/local/Ascend/firmware/version.info"];
const MAX_OUTPUT_BYTES: u64 = 64 << 10;
/// For each tool. A hung one may be stuck in the kernel, so this bounds what is left behind.
const MAX_HANGS: usize = 3;
/// What the loader exits with if a library is missing. That says nothing about the chips.
const CANNOT_LOAD: i32 = 127;

/// What the host has of the vendor's software.
pub struct Tools {
    found: Vec<(Tool, PathBuf)>,
    library_path: OsString,
    versions: Vec<Section>,
    limit: Duration,
}

#[derive(Clone)]
pub struct Section {
    pub command: String,
    pub output: String,
}

#[derive(Default)]
pub struct Transcript {
    pub sections: Vec<Section>,
    pub gaps: Vec<String>,
}

impl Tools {
    /// This reads the host's files, and so may block.
    pub fn find(settings: &Settings) -> Result<Self> {
        ensure!(settings.drivers().contains(&BackendKind::Ascend), "the backend is pci");
        // Beside a simulated machine, the real host's tools would describe other chips.
        let host = Host::new(match settings.backend {
            BackendChoice::Mock => Machine::open(&settings.mock_dir)?.host_root(),
            _ => settings.host_root.clone(),
        });
        let found = Tool::ALL.into_iter().filter_map(|tool| {
            Some((tool, tool.paths().iter().find_map(|path| host.locate(path))?))
        });
        let versions = VERSION_FILES.iter().filter_map(|path| {
            let (output, _) = read_end(&host.locate(path)?, MAX_OUTPUT_BYTES).ok()?;
            Some(Section { command: format!("cat {path}"), output })
        });
        Ok(Self {
            found: found.collect(),
            library_path: ascend_library_path(&settings.driver_config())?,
            versions: versions.collect(),
            limit: settings.answer_timeout,
        })
    }
}

pub async fn record(tools: &Tools, chips: &[ChipFacts], access: &mut DriverAccess) -> Transcript {
    let mut transcript = Transcript { sections: tools.versions.clone(), gaps: Vec::new() };
    let devices = chips.iter().map(|chip| &chip.device);
    let devices: Vec<&Device> = devices.filter(|it| it.backend == BackendKind::Ascend).collect();
    if devices.is_empty() {
        transcript.gaps.push("no Ascend chip is known, so none was asked about".to_owned());
    }
    for tool in Tool::ALL {
        let name = tool.paths()[0];
        let Some((_, path)) = tools.found.iter().find(|(found, _)| *found == tool) else {
            transcript.gaps.push(format!("the host has no {name}"));
            continue;
        };
        let mut batches = Vec::new();
        if tool == Tool::NpuSmi {
            batches.push(queries::OF_NODE.map(str::to_owned).into());
        }
        batches.extend(devices.iter().map(|device| queries::of_chip(tool, device, &devices)));
        let mut runner = Runner { tools, name, path, transcript: &mut transcript, hangs: 0 };
        if let Err(why) = runner.run_all(&batches, access).await {
            transcript.gaps.push(format!("{name} was not run, or not to the end: {why:#}"));
        }
    }
    transcript
}

struct Runner<'a> {
    tools: &'a Tools,
    name: &'static str,
    path: &'a PathBuf,
    transcript: &'a mut Transcript,
    hangs: usize,
}

impl Runner<'_> {
    /// A batch has the queries about one chip. If one hangs, the next batch follows.
    async fn run_all(&mut self, batches: &[Vec<String>], access: &mut DriverAccess) -> Result<()> {
        for batch in batches {
            ensure!(self.hangs < MAX_HANGS, "it hung {MAX_HANGS} times");
            for arguments in batch {
                access.check().await?;
                if !self.run(arguments, access).await? {
                    self.hangs += 1;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns whether the tool ended in time.
    async fn run(&mut self, arguments: &str, access: &DriverAccess) -> Result<bool> {
        let line = format!("{} {arguments}", self.name);
        let mut command = Command::new(self.path);
        command.args(arguments.split(' '));
        let run = program::run(command, Some(&self.tools.library_path), MAX_OUTPUT_BYTES);
        let output = match access.deadline.within(self.tools.limit, run).await {
            Ok(output) => output?,
            Err(why) if access.deadline.has_passed() => return Err(why),
            Err(why) => {
                let gap = format!(
                    "{line}: {why}, so it was killed, and further queries about the same subject skipped"
                );
                self.transcript.gaps.push(gap);
                return Ok(false);
            }
        };
        match output.status {
            None => self.transcript.gaps.push(format!("{line}: killed after 64 KiB of output")),
            Some(status) => ensure!(status.code() != Some(CANNOT_LOAD), output.first_line()),
        }
        // A query that fails is kept too. Its words are evidence, and many chips lack some query.
        self.transcript.sections.push(Section { command: line, output: output.text });
        Ok(true)
    }
}
