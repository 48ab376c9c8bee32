//! The subcommands, and the code that each one runs. The doc comments are the text of `--help`.

use std::pin::pin;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use npu_agent_api::Access;
use npu_agent_engine::policy::explain::Query;
use npu_agent_model::Action;

use super::invocation::{Invocation, complete_definition};
use super::name::Name;
use super::operate::{self, Chip, RunningAgent};
use super::output::print;
use super::runtime::{block_on, exit_if_stopping_hangs};
use super::{
    bundle, cdi, check_config, cleanup, doctor, fleet, history, mock, plugin_completion, remote,
    report, why,
};
use crate::admin::Request;
use crate::agent::{self, Agent};
use crate::config::{Overrides, Settings, SettingsFile};
use crate::drop_in::{self, Plan};
use crate::{acceptance, demo, logging};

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
    Status(operate::StatusOptions),
    /// Show what happened to a chip, and to which pods.
    History(history::Options),
    /// Print one page of evidence about a chip, for a hardware ticket.
    Report(report::Options),
    /// Say what a fault code means, and what is done about it.
    Explain {
        /// In hexadecimal, such as 80E01801; or a metric's decimal value, or a switch's or BMC's code.
        code: Query,
        #[command(flatten)]
        agent: RunningAgent,
    },
    /// Keep new work off a chip. Running pods are left alone.
    Cordon {
        #[command(flatten)]
        chip: Chip,
        /// Why, for `status` to show.
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Lift a cordon.
    Uncordon(Chip),
    /// Lift a chip's separation and clear its counts, or forget a chip that was removed.
    Release(Chip),
    /// Reset a chip and its reset group, once they have stayed idle.
    Reset(Chip),
    /// Run the acceptance test on an idle chip.
    Test(Chip),
    /// Withhold every chip and close the driver, so that it can be upgraded.
    Pause(RunningAgent),
    /// Lift a pause, and open the driver again.
    Resume(RunningAgent),
    /// Show every node's chips, worst first, from the API server.
    Fleet(fleet::Options),
    /// Say why a pod has no chips or cannot use them, and what happened to them.
    Why(why::Options),
    /// Check why this node would not work, and name the cure.
    Doctor(doctor::Options),
    /// Collect a support archive: status, history, logs and what the vendor's tools say.
    Bundle(bundle::Options),
    /// Check settings and policy files, with no agent, driver or cluster.
    CheckConfig(check_config::Options),
    /// Write the CDI spec of this host's chips, for podman, Docker or nerdctl.
    Cdi(cdi::Options),
    /// Remove what the agent wrote to this node and the cluster, after it has been uninstalled.
    Cleanup(cleanup::Options),
    /// Print a shell's completions for this program.
    Completions { shell: clap_complete::Shell },
    /// Make a simulated server, break it and mend it.
    Mock(mock::Options),
    #[command(hide = true)]
    Probe,
    #[command(hide = true)]
    KeepTest(acceptance::Target),
}

pub fn run(name: Name) -> Result<ExitCode> {
    let mut words = std::env::args_os();
    if let Some(program) = words.next().and_then(|name| drop_in::program(&name)) {
        let words: Vec<_> = words.map(|word| word.to_string_lossy().into_owned()).collect();
        match drop_in::plan(program, &words)? {
            Plan::Print(text) => print(&text)?,
            Plan::Run { settings, warnings } => serve(*settings, &warnings)?,
        }
    } else if name == Name::Completer {
        plugin_completion::run(&complete_definition(Command::command(), name))?;
    } else {
        match Invocation::read(Command::command(), name) {
            Invocation::OnNode { node, words, access }
                if words.first().is_some_and(|command| command == "bundle") =>
            {
                return bundle::fetch(name, &access, &node, &words);
            }
            Invocation::OnNode { node, words, access } => {
                return remote::run(name, &access, &node, &words);
            }
            Invocation::Here { matches, access } => {
                run_here(Command::from_arg_matches(&matches)?, &access)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn run_here(command: Command, access: &Access) -> Result<()> {
    match command {
        Command::Run { file, flags } => serve(file.resolve(*flags)?, &[]),
        Command::Demo(options) => block_on(demo::run(options)),
        Command::Status(options) => operate::status(options),
        Command::History(options) => history::run(options),
        Command::Report(options) => report::run(options),
        Command::Explain { code, agent } => operate::explain(code, agent),
        Command::Cordon { chip, note } => chip.act(Action::Cordon { note }),
        Command::Uncordon(chip) => chip.act(Action::Uncordon),
        Command::Release(chip) => chip.act(Action::Release),
        Command::Reset(chip) => chip.act(Action::Reset),
        Command::Test(chip) => chip.act(Action::Test),
        Command::Pause(agent) => agent.command(&Request::Pause),
        Command::Resume(agent) => agent.command(&Request::Resume),
        Command::Fleet(options) => {
            block_on(async { fleet::run(access.client().await?, options).await })
        }
        Command::Why(options) => block_on(why::run(options, access)),
        Command::Doctor(options) => doctor::run(options, access),
        Command::Bundle(options) => bundle::run(options),
        Command::CheckConfig(options) => check_config::run(options),
        Command::Cdi(options) => cdi::run(options),
        Command::Cleanup(options) => cleanup::run(options, access),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            let mut definition = complete_definition(Command::command(), Name::Agent);
            clap_complete::generate(shell, &mut definition, "npu-agent", &mut script);
            // clap_complete's bash script spells a program name with a hyphen in two ways, and
            // completes nothing unless they match.
            print(&String::from_utf8(script)?.replace("npu__subcmd__agent", "npu__agent"))
        }
        Command::Mock(options) => mock::run(options),
        Command::KeepTest(target) => acceptance::keep(&target),
        Command::Probe => npu_agent_probe::serve(),
    }
}

fn serve(settings: Settings, warnings: &[String]) -> Result<()> {
    let log = logging::start(&settings, logging::NonBlockingStderr::default());
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    block_on(async {
        let mut stop = pin!(agent::termination()?);
        exit_if_stopping_hangs()?;
        let start = async { Agent::start(drop_in::prepare(settings).await?, log).await };
        tokio::select! {
            started = start => started?.run_until(stop).await,
            stopped = &mut stop => stopped,
        }
    })
}

#[cfg(test)]
mod tests {
    use npu_agent_reference::{assert_current, table};

    use super::*;
    use crate::cli::invocation::{CLUSTER_COMMANDS, LOCAL_COMMANDS};

    fn cells(command: &clap::Command) -> [String; 3] {
        let name = command.get_name();
        let mut usage = name.to_owned();
        for argument in command.get_positionals() {
            let word = match argument.get_value_names() {
                Some([first, ..]) => first.to_string(),
                _ => argument.get_id().as_str().to_uppercase(),
            };
            let is_required = argument.is_required_set();
            usage += &if is_required { format!(" {word}") } else { format!(" [{word}]") };
        }
        if command.has_subcommands() {
            usage += " COMMAND";
        }
        let scope = match name {
            _ if CLUSTER_COMMANDS.contains(&name) => "The cluster",
            _ if LOCAL_COMMANDS.contains(&name) => "This machine",
            _ => "One node",
        };
        [format!("`{usage}`"), scope.to_owned(), format!("{}.", command.get_about().unwrap())]
    }

    #[test]
    fn the_reference_of_the_commands_is_current() {
        let definition = Command::command();
        let shown = definition.get_subcommands().filter(|command| !command.is_hide_set());
        let text = table(["Command", "Works on", "Purpose"], shown.map(cells));
        assert_current("commands.md", "commands", &text);
    }
}
