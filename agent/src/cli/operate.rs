//! The commands that talk to a running agent.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use npu_hal::FaultCode;

use super::print;
use crate::admin::{self, Request};
use crate::config::SettingsFile;
use npu_agent_model::{Action, Policy, Snapshot};
use npu_agent_engine::policy::explain;
use npu_agent_telemetry::status::Status;
use npu_agent_telemetry::status::table::{self, CLEAR_SCREEN, printable};

#[derive(Args)]
pub struct RunningAgent {
    #[command(flatten)]
    file: SettingsFile,
    /// The agent's socket [default: as the settings say]
    #[arg(long, env = "NPU_AGENT_ADMIN_SOCKET", hide_env_values = true, value_name = "PATH")]
    admin_socket: Option<PathBuf>,
}

#[derive(Args)]
pub struct StatusOptions {
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Print again every second; with --json, a document a line.
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    agent: RunningAgent,
}

#[derive(Args)]
pub struct Chip {
    /// A physical id such as 3, or a device id such as Ascend910-3.
    chip: String,
    #[command(flatten)]
    agent: RunningAgent,
}

impl RunningAgent {
    fn socket(self) -> Result<PathBuf> {
        self.admin_socket.map_or_else(|| self.file.admin_socket(), Ok)
    }
}

impl Chip {
    pub fn act(self, action: Action) -> Result<()> {
        let done: String =
            admin::ask(&self.agent.socket()?, &Request::Act { chip: self.chip, action })?;
        print(&(printable(&done) + "\n"))
    }
}

pub fn status(StatusOptions { json, watch, agent }: StatusOptions) -> Result<()> {
    let socket = agent.socket()?;
    let ask = || admin::ask::<Status>(&socket, &Request::Status);
    if !watch {
        return print(&if json {
            serde_json::to_string_pretty(&ask()?)? + "\n"
        } else {
            table::render(&ask()?)
        });
    }
    let between = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
    // It carries on through a restart of the agent.
    loop {
        print(&match (ask(), json) {
            (Ok(status), true) => serde_json::to_string(&status)? + "\n",
            (Ok(status), false) => between.to_owned() + &table::render(&status),
            (Err(error), true) => {
                serde_json::json!({"error": format!("{error:#}")}).to_string() + "\n"
            }
            (Err(error), false) => format!("{between}{error:#}\n"),
        })?;
        std::thread::sleep(Duration::from_secs(1));
    }
}

pub fn explain(code: FaultCode, agent: RunningAgent) -> Result<()> {
    let lines = admin::ask(&agent.socket()?, &Request::Explain { code }).unwrap_or_else(|_| {
        let mut lines = explain::explain(code, &Policy::default(), &Snapshot::default());
        lines.push("No agent answers, so this is the default policy.".to_owned());
        lines
    });
    print(&lines.iter().map(|line| printable(line) + "\n").collect::<String>())
}
