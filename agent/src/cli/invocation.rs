//! Reads a command line, and decides where its command runs.

use std::ffi::OsString;

use clap::ArgMatches;
use clap::error::ErrorKind;
use npu_agent_api::Access;

use super::cluster_flags::{self, ClusterFlags};
use super::name::Name;

/// A command in neither list is a node command, and takes `--node`.
pub(super) const CLUSTER_COMMANDS: [&str; 2] = ["fleet", "why"];
pub(super) const LOCAL_COMMANDS: [&str; 5] = ["run", "demo", "completions", "probe", "keep-test"];
/// The node commands that use the API server when they run here.
const API_USERS: [&str; 2] = ["doctor", "cleanup"];
/// These are for the host that has the chips, so the plugin's help leaves them out.
const HOST_COMMANDS: [&str; 5] = ["run", "demo", "completions", "cdi", "cleanup"];

pub enum Invocation {
    Here { matches: ArgMatches, access: Access },
    OnNode { node: String, words: Vec<OsString>, access: Access },
}

/// Adds the cluster's flags to the commands that take them, and the name that the user typed.
pub fn complete_definition(definition: clap::Command, name: Name) -> clap::Command {
    let definition = definition.mut_subcommands(|command| {
        let word = command.get_name().to_owned();
        let is_hidden =
            command.is_hide_set() || (name != Name::Agent && HOST_COMMANDS.contains(&&*word));
        let command = command.hide(is_hidden);
        if LOCAL_COMMANDS.contains(&&*word) {
            return command;
        }
        cluster_flags::add_to(command, !CLUSTER_COMMANDS.contains(&&*word))
    });
    if name == Name::Agent {
        return definition;
    }
    definition
        .name("kubectl-npu")
        .bin_name(name.typed())
        .about("Look after a cluster's Huawei Ascend NPUs, through npu-agent.")
        .after_help("Every command but `fleet` and `why` is about one node: add --node NODE.")
}

impl Invocation {
    /// Like clap, this ends the process after `--help` or a mistake.
    pub fn read(definition: clap::Command, name: Name) -> Self {
        let mut definition = complete_definition(definition, name);
        let (flags, words) = ClusterFlags::split(&definition, std::env::args_os().skip(1));
        let line = std::iter::once(name.typed().into()).chain(words.iter().cloned());
        let matches =
            definition.try_get_matches_from_mut(line).unwrap_or_else(|error| error.exit());
        if let Some((command, arguments)) = matches.subcommand()
            && let Some(mistake) = mistake(name, command, arguments, &flags)
        {
            let mut usage = definition.find_subcommand(command).unwrap_or(&definition).clone();
            usage.error(ErrorKind::ArgumentConflict, mistake).exit();
        }
        let prefer_kubectl = name == Name::Plugin;
        let access = Access { prefer_kubectl, interactive: true, ..flags.access };
        match flags.node {
            Some(node) => Self::OnNode { node, words, access },
            None => Self::Here { matches, access },
        }
    }
}

/// Why the command cannot run with these flags under this name.
fn mistake(
    name: Name,
    command: &str,
    arguments: &ArgMatches,
    flags: &ClusterFlags,
) -> Option<String> {
    let is_local = LOCAL_COMMANDS.contains(&command);
    let is_for_cluster = CLUSTER_COMMANDS.contains(&command);
    if flags.node.is_some() {
        return (is_local || is_for_cluster).then(|| format!("`{command}` does not take --node"));
    }
    if name == Name::Plugin && !is_for_cluster {
        let needs_no_node = match command {
            "explain" | "probe" | "demo" => true,
            "check-config" => arguments.contains_id("only"),
            _ => false,
        };
        return match command {
            _ if needs_no_node => None,
            "completions" => {
                Some("for completions, link this program as kubectl_complete-npu".into())
            }
            _ if is_local => {
                Some(format!("`{command}` is not for the plugin: use `npu-agent {command}`"))
            }
            _ => Some(format!(
                "`{command}` is about one node: add --node NODE. `kubectl npu fleet` lists the nodes"
            )),
        };
    }
    let flag = flags.first_connection_flag?;
    if is_local {
        return Some(format!("`{command}` does not take --{flag}"));
    }
    let uses_cluster = is_for_cluster || API_USERS.contains(&command);
    (!uses_cluster).then(|| format!("`{command}` takes --{flag} only together with --node"))
}
