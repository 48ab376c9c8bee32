//! The command line.

mod mock;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser};

use crate::admin::status::Status;
use crate::admin::{self, Request};
use crate::agent::{self, Agent};
use crate::config::{Overrides, SettingsFile};
use crate::{demo, logging, probe};

/// Kubernetes node agent for Huawei Ascend NPUs: device plugin, health and metrics.
#[derive(Parser)]
#[command(name = "npu-agent", version)]
enum Command {
    /// Run the agent.
    Run {
        #[command(flatten)]
        file: SettingsFile,
        #[command(flatten)]
        flags: Box<Overrides>,
    },
    /// Run the agent on a simulated server and kubelet. Needs no root, cluster or hardware.
    Demo(demo::Options),
    /// Show each chip, its pod, and why it is not offered.
    Status {
        /// Print JSON.
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        agent: RunningAgent,
    },
    /// Make a simulated server, break it and mend it.
    Mock(mock::Options),
    #[command(hide = true)]
    Probe,
}

#[derive(Args)]
struct RunningAgent {
    #[command(flatten)]
    file: SettingsFile,
    /// The agent's socket [default: as the settings say]
    #[arg(long, env = "NPU_AGENT_ADMIN_SOCKET", hide_env_values = true, value_name = "PATH")]
    admin_socket: Option<PathBuf>,
}

impl RunningAgent {
    fn socket(self) -> Result<PathBuf> {
        self.admin_socket
            .map_or_else(|| Ok(self.file.beneath(Overrides::default())?.admin_socket), Ok)
    }
}

pub fn run() -> Result<()> {
    match Command::parse() {
        Command::Run { file, flags } => {
            let settings = file.beneath(*flags)?;
            logging::start(&settings, io::stderr);
            block_on(async {
                let stop = agent::termination()?;
                Agent::start(settings).await?.run_until(stop).await
            })
        }
        Command::Demo(options) => block_on(demo::run(options)),
        Command::Status { json, agent } => {
            let status: Status = admin::ask(&agent.socket()?, &Request::Status)?;
            print(&if json {
                serde_json::to_string_pretty(&status)? + "\n"
            } else {
                admin::table::render(&status)
            })
        }
        Command::Mock(options) => print(&mock::run(options)?),
        Command::Probe => probe::serve(),
    }
}

/// One thread is plenty. It also outlives every probe, whose death signal is tied to it.
fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
