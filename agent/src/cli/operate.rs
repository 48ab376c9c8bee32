//! The commands that talk to a running agent.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use npu_agent_engine::policy::explain::{self, Query};
use npu_agent_model::{Action, Policy, Recovery, Snapshot, printable};
use npu_agent_telemetry::status::Status;
use npu_agent_telemetry::status::table::{self, CLEAR_SCREEN};
use serde_json::json;

use super::output::{print, print_json, printable_json};
use crate::admin::{self, Request};
use crate::config::SettingsFile;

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
    /// End when standard input does. A container runtime goes on reading the output of a command
    /// whose `kubectl exec` has gone, so nothing else would end a watch through --node.
    #[arg(long, hide = true)]
    until_eof: bool,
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
    /// Sends a request that changes something, and prints the outcome.
    pub fn command(self, request: &Request) -> Result<()> {
        let outcome: String = admin::ask(&self.socket()?, request)?;
        print(&(printable(&outcome) + "\n"))
    }

    pub fn socket(self) -> Result<PathBuf> {
        if let Some(socket) = self.admin_socket {
            return Ok(socket);
        }
        let (socket, mistake) = self.file.admin_socket()?;
        if let Some(mistake) = mistake {
            let warning = format!("trying {} in spite of the {mistake:#}", socket.display());
            let _ = writeln!(io::stderr(), "npu-agent: {}", printable(&warning));
        }
        Ok(socket)
    }
}

impl Chip {
    pub fn act(self, action: Action) -> Result<()> {
        self.agent.command(&Request::Act { chip: self.chip, action })
    }
}

pub fn status(StatusOptions { json, watch, until_eof, agent }: StatusOptions) -> Result<()> {
    let socket = agent.socket()?;
    if until_eof {
        std::thread::Builder::new().spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(0)
        })?;
    }
    if watch {
        return watch_status(&socket, json);
    }
    let status: Status = admin::ask(&socket, &Request::Status)?;
    if json { print_json(&status) } else { print(&table::render(&status)) }
}

/// An agent that does not answer is shown as such, so that this outlasts a restart of the agent.
fn watch_status(socket: &Path, json: bool) -> Result<()> {
    let separator = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
    loop {
        let text = match admin::ask::<Status>(socket, &Request::Status) {
            Ok(status) if json => printable_json(&serde_json::to_string(&status)?) + "\n",
            Ok(status) => separator.to_owned() + &table::render(&status),
            Err(error) if json => {
                json!({"error": printable(&format!("{error:#}"))}).to_string() + "\n"
            }
            Err(error) => format!("{separator}{}\n", printable(&format!("{error:#}"))),
        };
        print(&text)?;
        std::thread::sleep(Duration::from_secs(1));
    }
}

pub fn explain(code: Query, agent: RunningAgent) -> Result<()> {
    let request = Request::Explain { code: code.clone() };
    let lines = admin::ask(&agent.socket()?, &request).unwrap_or_else(|_| {
        let node = explain::Node {
            policy: &Policy::default(),
            recovery: &Recovery::default(),
            snapshot: &Snapshot::default(),
        };
        let mut lines = explain::explain(&code, &node);
        lines.push("No agent answers, so this is the default policy.".to_owned());
        lines
    });
    print(&lines.iter().map(|line| printable(line) + "\n").collect::<String>())
}
