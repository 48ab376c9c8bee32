//! Measures what the agent uses: memory, descriptors, threads, processes and disk.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;

use serde_json::Value;

use super::TICK;
use super::admin::ADMIN_SOCKET;
use super::run::Run;
use super::testbed::{STATE_DIR, Testbed};

/// A request under way has a descriptor, and may have a thread or a temporary file. So each figure is
/// the lowest of this many readings.
const READINGS: usize = 5;
/// This file of the state directory exists only while Events wait.
const EVENTS: &str = "events.json";
const PLUGIN_SOCKETS: &str = "var/lib/kubelet/device-plugins/Ascend910-";
/// Where the agent's pod can write, besides the state directory and its container's own files.
const MOUNTS: [&str; 5] = [
    "var/run/cdi",
    "var/lib/kubelet/device-plugins",
    "var/lib/kubelet/plugins_registry",
    "user/restore/reset",
    "user/cluster-info/datatrace-config",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    /// The resident memory of the agent's main process, with the pages of its binary.
    ResidentKib,
    /// Its heap and stacks.
    AnonymousKib,
    Descriptors,
    Threads,
    /// With zombies.
    Children,
    /// The sums over those children.
    ChildAnonymousKib,
    ChildDescriptors,
    ChildThreads,
    HistoryKib,
    /// The Events in [`EVENTS`]. The test causes more than the agent's rate limit lets it send.
    WaitingEvents,
    /// The state directory without the history and those Events.
    StateKib,
    /// `state.json` without its padding, which would hide growth.
    StateTextKib,
    /// The files that the agent has written anywhere, but for those two.
    Files,
    /// The size of those outside the state directory.
    OtherKib,
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The agent's, on the node.
    pub pid: i32,
    pub figures: BTreeMap<Resource, u64>,
    /// The names of the files that [`Resource::Files`] counts.
    pub files: Vec<PathBuf>,
}

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "of process {}: {:?}", self.pid, self.figures)
    }
}

pub fn measure(run: &Run) -> Usage {
    let read = || run.wait_for("a reading of the agent's process", || read_usage(&run.bed));
    let mut lowest = read();
    for _ in 1..READINGS {
        sleep(TICK);
        for (resource, figure) in read().figures {
            lowest.figures.entry(resource).and_modify(|low| *low = figure.min(*low));
        }
    }
    lowest
}

/// A number in `/proc/PID/status`.
fn status_field(bed: &Testbed, pid: i32, name: &str) -> Option<u64> {
    let status = fs::read_to_string(bed.process_file(pid, "status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

fn descriptors(bed: &Testbed, pid: i32) -> Option<u64> {
    Some(fs::read_dir(bed.process_file(pid, "fd")).ok()?.count() as u64)
}

/// The size of each file below `directory`, by its path from there.
fn files_below(directory: &Path) -> BTreeMap<PathBuf, u64> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let (name, Ok(metadata)) = (PathBuf::from(entry.file_name()), entry.metadata()) else {
            continue;
        };
        if metadata.is_dir() {
            let inner = files_below(&entry.path());
            files.extend(inner.into_iter().map(|(path, size)| (name.join(path), size)));
        } else {
            files.insert(name, metadata.len());
        }
    }
    files
}

/// The directory in which the overlay file system keeps what the container has written to its root.
fn writable_layer(bed: &Testbed, pid: i32) -> Option<PathBuf> {
    let mounts = fs::read_to_string(bed.process_file(pid, "mounts")).ok()?;
    let root = mounts.lines().find(|mount| mount.split(' ').nth(1) == Some("/"))?;
    let layer = root.split([' ', ',']).find_map(|option| option.strip_prefix("upperdir=/"))?;
    Some(bed.root.join(layer))
}

/// A killed agent leaves its socket until kubelet next starts, since no agent removes another's.
fn is_earlier_agents_socket(bed: &Testbed, pid: i32, path: &Path) -> bool {
    let made =
        |path: &Path| bed.process_file(pid, "root").join(path).metadata().ok()?.modified().ok();
    let is_plugin_socket = path.to_string_lossy().starts_with(PLUGIN_SOCKETS);
    // An agent makes its admin socket before it registers.
    is_plugin_socket && made(path) < made(Path::new(ADMIN_SOCKET))
}

fn kib(files: &BTreeMap<PathBuf, u64>) -> u64 {
    files.values().sum::<u64>().div_ceil(1024)
}

fn read_usage(bed: &Testbed) -> Option<Usage> {
    let pid = bed.pid_of("run")?;
    let is_child = |other: &i32| status_field(bed, *other, "PPid") == u64::try_from(pid).ok();
    let children = Vec::from_iter(bed.pids().filter(is_child));
    let over_children = |read: &dyn Fn(i32) -> Option<u64>| -> u64 {
        children.iter().filter_map(|child| read(*child)).sum()
    };

    let (history, mut state): (BTreeMap<_, _>, BTreeMap<_, _>) =
        files_below(&bed.root.join(STATE_DIR))
            .into_iter()
            .partition(|(path, _)| path.starts_with("history"));
    state.remove(Path::new(EVENTS));
    let events = fs::read(bed.root.join(STATE_DIR).join(EVENTS));
    let events: Vec<Value> =
        events.map_or(Vec::new(), |text| serde_json::from_slice(&text).unwrap());
    let state_text = fs::read_to_string(bed.root.join(STATE_DIR).join("state.json")).ok()?;
    let mut other = files_below(&writable_layer(bed, pid)?);
    for mount in MOUNTS {
        let files = files_below(&bed.process_file(pid, "root").join(mount));
        other.extend(files.into_iter().map(|(path, size)| (Path::new(mount).join(path), size)));
    }
    other.retain(|path, _| !path.ends_with("kubelet_internal_checkpoint"));
    other.retain(|path, _| !is_earlier_agents_socket(bed, pid, path));
    let files = Vec::from_iter(state.keys().chain(other.keys()).cloned());

    let figures = BTreeMap::from([
        (Resource::ResidentKib, status_field(bed, pid, "VmRSS")?),
        (Resource::AnonymousKib, status_field(bed, pid, "RssAnon")?),
        (Resource::Descriptors, descriptors(bed, pid)?),
        (Resource::Threads, status_field(bed, pid, "Threads")?),
        (Resource::Children, children.len() as u64),
        (Resource::ChildAnonymousKib, over_children(&|child| status_field(bed, child, "RssAnon"))),
        (Resource::ChildDescriptors, over_children(&|child| descriptors(bed, child))),
        (Resource::ChildThreads, over_children(&|child| status_field(bed, child, "Threads"))),
        (Resource::HistoryKib, kib(&history)),
        (Resource::WaitingEvents, events.len() as u64),
        (Resource::StateKib, kib(&state)),
        (Resource::StateTextKib, state_text.trim_end().len().div_ceil(1024) as u64),
        (Resource::Files, files.len() as u64),
        (Resource::OtherKib, kib(&other)),
    ]);
    Some(Usage { pid, figures, files })
}
