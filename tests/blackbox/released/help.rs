//! `--help` of every command, and of the two names under which the agent replaces the vendor's.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use super::facts::Facts;
use super::golden;
use crate::node::{BINARY, text};

const FILE: &str = "help.txt";
const PROGRAMS: [&str; 3] = ["npu-agent", "device-plugin", "npu-exporter"];
/// In the golden file, this comes before each command line.
const PROMPT: &str = "$ ";
/// Clap indents the further lines of an entry by this much.
const CONTINUATION: &str = "          ";

/// Descriptions that have been reworded on purpose since the release: the start of the command
/// lines concerned, the words then, and the words now.
const REWORDED: &[(&str, &str, &str)] = &[
    ("device-plugin", "no effect: the fault policy times a link that is down", ""),
    (
        "npu-exporter",
        "-containerMode          no effect: pods come from kubelet's pod-resources socket, if it is mounted",
        "-containerMode no effect: each mounted socket is tried, whatever the runtime",
    ),
    (
        "npu-exporter",
        "no effect: pods come from kubelet's pod-resources socket, if it is mounted",
        "",
    ),
    (
        "npu-agent explain",
        "such as 80E01801",
        "such as 80E01801; or a metric's decimal value, or a switch's or BMC's code",
    ),
    (
        "npu-agent",
        "Return a recovered chip to service without an operator",
        "Automatic return: offer a recovered chip again without an operator",
    ),
    (
        "npu-agent",
        "Let a switch fault make running work leave the node",
        "Let a switch fault make the node's chips faulty, and not only withheld",
    ),
    (
        "npu-agent",
        "Let a BMC alarm make running work leave the node",
        "Let a BMC alarm make the node's chips faulty, and not only withheld",
    ),
    (
        "npu-agent",
        "Taint the node npu-agent.io/unfit:NoSchedule while no chip is fit",
        "Taint the node npu-agent.io/unfit:NoSchedule while no chip is offered",
    ),
    (
        "npu-agent",
        "Require a client certificate from one of these PEM authorities, except for the probes",
        "Require a client certificate from one of these PEM authorities, except for /healthz and /readyz",
    ),
    ("npu-agent", "The folder of the simulated machine", "The directory of the simulated server"),
    ("npu-agent", "Kubelet's folder for", "Kubelet's directory for"),
    ("npu-agent", "a chip must be well before", "a chip must be healthy before"),
    ("npu-agent", "The folder of faultCode.json", "The directory of faultCode.json"),
    ("npu-agent", "text or json", "The format of the log: text or json"),
    (
        "npu-agent",
        "error, warn, info or debug",
        "The least severe messages to log: error, warn, info or debug",
    ),
    ("npu-agent", "without CAP_SYS_ADMIN.", "without full privileges."),
    ("npu-agent", "In a container that locks", "In a container, doing so locks"),
    (
        "npu-agent mock",
        "such as `temperature`",
        "such as `temperature`; or `mcu`, for the card's controller",
    ),
    (
        "npu-agent mock hang",
        "once they have taken effect",
        "once they have taken effect, and an A3's in-band reset, with its dies off the bus",
    ),
    (
        "npu-agent mock drop",
        "Calls to it give -8012",
        "Calls to it give -8012, and a new listing leaves it out",
    ),
    (
        "npu-agent mock drop",
        "It has no device node, and a new listing leaves it out",
        "It has no device node or logical id either",
    ),
];

/// Adds the help of `command`, and of each command below it.
fn collect(links: &Path, command: &str, pages: &mut BTreeMap<String, String>) {
    let mut words = command.split(' ');
    let program = links.join(words.next().unwrap());
    let output = Command::new(program).args(words).arg("--help").env_clear().output().unwrap();
    assert!(output.status.success(), "{command}: {}", text(&output.stderr));
    let page = text(&output.stdout) + &text(&output.stderr);

    let listing = page.lines().skip_while(|line| *line != "Commands:").skip(1);
    for name in listing.map_while(|line| line.split_whitespace().next()) {
        if name != "help" {
            collect(links, &format!("{command} {name}"), pages);
        }
    }
    pages.insert(command.to_owned(), page);
}

/// One fact for each command, argument or option. Spacing is ignored, since a longer name moves
/// the whole column.
fn entries(page: &str) -> Facts {
    let mut entries: Vec<Vec<&str>> = Vec::new();
    for line in page.lines().filter(|line| !line.trim().is_empty()) {
        match entries.last_mut() {
            Some(entry) if line.starts_with(CONTINUATION) => entry.extend(line.split_whitespace()),
            _ => entries.push(line.split_whitespace().collect()),
        }
    }
    entries.iter().map(|words| words.join(" ")).collect()
}

#[test]
fn every_command_and_flag_keeps_its_help_default_and_variable() {
    let links = tempfile::tempdir().unwrap();
    let mut pages = BTreeMap::new();
    for program in PROGRAMS {
        symlink(BINARY, links.path().join(program)).unwrap();
        collect(links.path(), program, &mut pages);
    }
    if golden::is_recording() {
        let sections = pages.iter().map(|(command, page)| format!("\n{PROMPT}{command}\n{page}"));
        return golden::write(FILE, &sections.collect::<String>());
    }

    let released = golden::read(FILE);
    assert!(released.contains(PROMPT), "{FILE} has no command");
    for section in released.split(&format!("\n{PROMPT}")).skip(1) {
        let (command, released_page) = section.split_once('\n').unwrap();
        let mut released_page = released_page.to_owned();
        for (commands, then, now) in REWORDED {
            if command.starts_with(commands) {
                released_page = released_page.replace(then, now);
            }
        }
        let page = pages.get(command).unwrap_or_else(|| panic!("`{command}` is gone"));
        golden::assert_kept(command, &entries(&released_page), &entries(page));
    }
}
