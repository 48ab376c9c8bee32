//! Answers kubectl's request to complete a word of `kubectl npu ...`.

use std::process::Stdio;

use anyhow::Result;
use npu_agent_api::Access;
use npu_agent_model::printable;

use super::cluster_flags::ClusterFlags;
use super::output::print;

/// The last line tells the shell whether it may offer file names.
const NO_FILES: &str = ":4";
const FILES: &str = ":0";

/// The arguments are the words after `npu`. The last one is being typed, and may be empty.
pub fn run(definition: &clap::Command) -> Result<()> {
    let mut words: Vec<_> = std::env::args_os().skip(1).collect();
    let typed = words.pop().unwrap_or_default().to_string_lossy().into_owned();
    let previous = words.last().map(|word| word.to_string_lossy().into_owned()).unwrap_or_default();
    let (flags, words) = ClusterFlags::split(definition, words);
    let mut commands = vec![definition];
    for word in &words {
        commands.extend(commands.last().and_then(|command| command.find_subcommand(word)));
    }
    let command = commands.last().unwrap_or(&definition);

    let candidates = match previous.as_str() {
        "--kubeconfig" => return print(&format!("{FILES}\n")),
        "--node" => names(&flags.access, &["get", "nodes"]),
        "--namespace" | "-n" => names(&flags.access, &["get", "namespaces"]),
        "--context" => names(&flags.access, &["config", "get-contexts"]),
        _ if typed.starts_with('-') => {
            let arguments = commands.iter().flat_map(|command| command.get_arguments());
            let shown = arguments.filter(|argument| !argument.is_hide_set());
            shown.filter_map(|argument| Some(format!("--{}", argument.get_long()?))).collect()
        }
        _ if command.get_name() == "why" => names(&flags.access, &["get", "pods"]),
        _ if command.get_name() == "check-config" => return print(&format!("{FILES}\n")),
        _ => {
            let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
            shown.map(|command| command.get_name().to_owned()).collect()
        }
    };
    let matching = candidates.iter().filter(|candidate| candidate.starts_with(&typed));
    print(
        &(matching.map(|candidate| printable(candidate) + "\n").collect::<String>()
            + NO_FILES
            + "\n"),
    )
}

/// What kubectl lists, or nothing if it fails.
fn names(access: &Access, listing: &[&str]) -> Vec<String> {
    let mut kubectl = access.kubectl();
    kubectl.args(listing).args(["--output=name", "--request-timeout=5s"]).stdout(Stdio::piped());
    kubectl.args(access.namespace.iter().map(|namespace| format!("--namespace={namespace}")));
    let listed = kubectl.output().map(|output| output.stdout).unwrap_or_default();
    let without_kind = |line: &str| match line.split_once('/') {
        Some(("node" | "namespace" | "pod", name)) => name.to_owned(),
        _ => line.to_owned(),
    };
    String::from_utf8_lossy(&listed).lines().map(without_kind).collect()
}
