//! `--node`, and kubectl's flags that say how to reach the cluster.
//!
//! They are taken out of the command line before clap reads it. So they may stand before the
//! command, as with kubectl, and what remains is exactly the line to run on the node.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, ArgAction, Command};
use npu_agent_api::Access;

struct Flag {
    long: &'static str,
    short: Option<char>,
    /// `None` for a switch.
    value: Option<&'static str>,
    /// `None` for those that `--help` leaves to `kubectl options`.
    help: Option<&'static str>,
}

const fn shown(long: &'static str, value: &'static str, help: &'static str) -> Flag {
    Flag { long, short: None, value: Some(value), help: Some(help) }
}

const fn hidden(long: &'static str) -> Flag {
    Flag { long, short: None, value: Some("VALUE"), help: None }
}

const HEADING: &str = "Reaching the cluster";
const NODE: &str = "node";
const FLAGS: [Flag; 20] = [
    shown(NODE, "NODE", "Run this in the agent's pod on that node, through kubectl"),
    shown("kubeconfig", "FILE", "The kubeconfig. Kubectl's other connection flags work too"),
    shown("context", "NAME", "The kubeconfig's context"),
    Flag {
        short: Some('n'),
        ..shown(
            "namespace",
            "NAME",
            "For `why`, the pod's. With --node, the agent's [default: any]",
        )
    },
    Flag { short: Some('s'), ..hidden("server") },
    Flag { value: None, ..hidden("insecure-skip-tls-verify") },
    Flag { value: None, ..hidden("disable-compression") },
    hidden("as"),
    hidden("as-group"),
    hidden("as-uid"),
    hidden("cache-dir"),
    hidden("certificate-authority"),
    hidden("client-certificate"),
    hidden("client-key"),
    hidden("cluster"),
    hidden("request-timeout"),
    hidden("tls-server-name"),
    hidden("token"),
    hidden("user"),
    Flag { value: None, ..hidden("match-server-version") },
];

impl Flag {
    /// `Some` if the word is this flag, with the value that is part of the word, if any.
    fn read<'a>(&self, word: &'a OsStr) -> Option<Option<&'a OsStr>> {
        let word = word.as_bytes();
        let after_long = word.strip_prefix(format!("--{}", self.long).as_bytes());
        let after_short = || word.strip_prefix(format!("-{}", self.short?).as_bytes());
        match after_long.or_else(after_short)? {
            [] => Some(None),
            [b'=', value @ ..] => Some(Some(OsStr::from_bytes(value))),
            value if after_long.is_none() => Some(Some(OsStr::from_bytes(value))),
            _ => None,
        }
    }

    /// Whether the command has a flag of its own by this name, as `mock drop` has `--as`.
    fn is_taken_by(&self, command: &Command) -> bool {
        command
            .get_arguments()
            .any(|own| own.get_long() == Some(self.long) && own.get_help_heading() != Some(HEADING))
    }

    fn is_taken_within(&self, command: &Command) -> bool {
        self.is_taken_by(command) || command.get_subcommands().any(|sub| self.is_taken_within(sub))
    }

    fn argument(&self) -> Arg {
        let argument = Arg::new(self.long).long(self.long).short(self.short).global(true);
        let argument = argument.help(self.help.unwrap_or_default()).hide(self.help.is_none());
        let argument = argument.help_heading(HEADING);
        match self.value {
            Some(name) => argument.value_name(name),
            None => argument.action(ArgAction::SetTrue),
        }
    }
}

/// Tells clap of the flags, for help and completions.
pub fn add_to(command: Command, with_node: bool) -> Command {
    let applies =
        |flag: &&Flag| (with_node || flag.long != NODE) && !flag.is_taken_within(&command);
    let arguments: Vec<_> = FLAGS.iter().filter(applies).map(Flag::argument).collect();
    command.args(arguments)
}

#[derive(Default)]
pub struct ClusterFlags {
    pub node: Option<String>,
    pub access: Access,
    /// The name of the first flag that was given, other than `--node`.
    pub first_connection_flag: Option<&'static str>,
}

impl ClusterFlags {
    /// Returns the flags, and the other words. A flag that lacks its value stays among those, for
    /// clap to report.
    pub fn split(
        mut command: &Command,
        words: impl IntoIterator<Item = OsString>,
    ) -> (Self, Vec<OsString>) {
        let (mut flags, mut rest) = (Self::default(), Vec::new());
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            if word == "--" {
                rest.push(word);
                rest.extend(words);
                break;
            }
            let found = FLAGS.iter().filter(|flag| !flag.is_taken_by(command)).find_map(|flag| {
                let value = match flag.read(&word)? {
                    Some(attached) => attached.to_owned(),
                    None if flag.value.is_none() => "true".into(),
                    None => words.next_if(|next| !next.as_bytes().starts_with(b"-"))?,
                };
                Some((flag.long, value))
            });
            match found {
                Some((name, value)) => flags.set(name, value),
                None => {
                    command = command.find_subcommand(&word).unwrap_or(command);
                    rest.push(word);
                }
            }
        }
        (flags, rest)
    }

    fn set(&mut self, name: &'static str, value: OsString) {
        let text = value.to_string_lossy().into_owned();
        if name == NODE {
            self.node = Some(text);
            return;
        }
        self.first_connection_flag.get_or_insert(name);
        // As for kubectl, an empty value is the same as none.
        let given = !text.is_empty();
        match name {
            "kubeconfig" => self.access.kubeconfig = given.then(|| value.into()),
            "context" => self.access.context = given.then_some(text),
            "namespace" => self.access.namespace = given.then_some(text),
            _ => {
                let mut word = OsString::from(format!("--{name}="));
                word.push(value);
                self.access.other_flags.push(word);
            }
        }
    }
}
