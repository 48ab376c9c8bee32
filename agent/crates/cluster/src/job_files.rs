//! Mirrors the ConfigMaps through which resumable training is steered, for the jobs on this node.
//!
//! Jobs mount these folders and can write to them, so nothing in them is ever followed.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kube::ResourceExt;
use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Session;
use npu_agent_api::retries;
use crate::config::Labels;
use npu_agent_engine::ProblemKind;

/// The folder under the root, the ConfigMap's prefix, and its keys.
const KINDS: [(&str, &str, &[&str]); 2] = [
    ("restore/reset", "reset-config-", &["reset.json", "restartType"]),
    ("cluster-info/datatrace-config", "data-trace-", &["profilingSwitch"]),
];
/// A job's next pod may have mounted the folder before we hear of it.
const POLLS_TO_LINGER: u32 = 30;
const STAGED: &str = ".npu-agent.new";

#[derive(Clone)]
struct Folder {
    parent: PathBuf,
    name: String,
    keys: &'static [&'static str],
}

impl Folder {
    fn open(&self, create: bool) -> nix::Result<(OwnedFd, OwnedFd)> {
        let directory = OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let parent = fcntl::open(&self.parent, directory, Mode::empty())?;
        if create {
            mkdirat(&parent, &*self.name, Mode::from_bits_truncate(0o755))
                .or_else(ignore(Errno::EEXIST))?;
        }
        fcntl::openat(&parent, &*self.name, directory | OFlag::O_NOFOLLOW, Mode::empty())
            .map(|own| (parent, own))
    }

    fn mirror(&self, data: &BTreeMap<String, String>) -> io::Result<()> {
        let (_, folder) = match self.open(!data.is_empty()) {
            Err(Errno::ENOENT) if data.is_empty() => return Ok(()),
            opened => opened?,
        };
        let remove = |name: &str| {
            unlinkat(&folder, name, UnlinkatFlags::NoRemoveDir).or_else(ignore(Errno::ENOENT))
        };
        for key in self.keys {
            let Some(text) = data.get(*key) else {
                remove(key)?;
                continue;
            };
            remove(STAGED)?;
            let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
            File::from(fcntl::openat(&folder, STAGED, flags, Mode::from_bits_truncate(0o644))?)
                .write_all(text.as_bytes())?;
            fcntl::renameat(&folder, STAGED, &folder, *key)?;
        }
        Ok(())
    }

    /// The folder stays if the job has left files of its own in it.
    fn remove(&self) {
        if let (Ok(()), Ok((parent, _))) = (self.mirror(&BTreeMap::new()), self.open(false)) {
            let _ = unlinkat(&parent, &*self.name, UnlinkatFlags::RemoveDir);
        }
    }
}

pub fn parents(root: &Path) -> [PathBuf; 2] {
    KINDS.map(|(parent, ..)| root.join(parent))
}

/// Takes our files out of a job's folder, and says whether it had any.
pub fn remove(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    let (Some(parent), Some(name)) = (path.parent(), name) else { return false };
    let kind = KINDS.iter().find(|(_, prefix, _)| name.contains(&format!(".{prefix}")));
    let Some((_, _, keys)) = kind else { return false };
    let present = || keys.iter().any(|key| path.join(key).symlink_metadata().is_ok());
    let before = present();
    Folder { parent: parent.to_owned(), name: name.to_owned(), keys }.remove();
    before && !present()
}

fn ignore(harmless: Errno) -> impl Fn(Errno) -> nix::Result<()> {
    move |error| if error == harmless { Ok(()) } else { Err(error) }
}

struct Job {
    folders: Vec<Folder>,
    mirrors: JoinSet<Result<Infallible>>,
    last_seen: Instant,
}

pub(super) async fn keep(session: Session) -> Result<Infallible> {
    let link = &session.link;
    let linger = link.settings.poll_interval * POLLS_TO_LINGER;
    let (mut changes, mut jobs) = (link.api.changes(), BTreeMap::<(String, String), Job>::new());
    let mut here = BTreeSet::new();
    loop {
        // They were here until this moment.
        jobs.iter_mut()
            .filter(|(key, _)| here.contains(*key))
            .for_each(|(_, job)| job.last_seen = Instant::now());
        let (snapshot, pods) = (link.reader.mindcluster(), link.api.pods().unwrap_or_default());
        let resources = snapshot.resources();
        let ours = pods.values().filter(|pod| {
            !pod.finished && pod.requests.iter().any(|ask| resources.contains(&*ask.resource))
        });
        // The name goes into a path and a selector.
        let plain = |job: &String| !job.is_empty() && Labels::valid_value(job) == *job;
        here = ours
            .filter_map(|pod| Some((pod.name.namespace.clone(), pod.job.clone().filter(plain)?)))
            .collect();
        for key in &here {
            jobs.entry(key.clone()).or_insert_with(|| start(&session, key));
        }
        let gone: Vec<_> = jobs
            .extract_if(.., |key, job| !here.contains(key) && job.last_seen.elapsed() >= linger)
            .collect();
        for (_, mut job) in gone {
            job.mirrors.shutdown().await;
            job.folders.iter().for_each(Folder::remove);
        }
        match jobs.len() > here.len() {
            true => timeout(linger, changes.next_pods()).await.unwrap_or(Ok(()))?,
            false => changes.next_pods().await?,
        }
    }
}

fn start(session: &Session, (namespace, job): &(String, String)) -> Job {
    let mut started =
        Job { folders: Vec::new(), mirrors: JoinSet::new(), last_seen: Instant::now() };
    for (parent, prefix, keys) in KINDS {
        let (parent, name) =
            (session.link.settings.job_files_root.join(parent), format!("{prefix}{job}"));
        // Where it is not mounted, no job can be reading it.
        if parent.is_dir() {
            let folder = Folder { parent, name: format!("{namespace}.{name}"), keys };
            started.mirrors.spawn(mirror(session.clone(), namespace.clone(), name, folder.clone()));
            started.folders.push(folder);
        }
    }
    started
}

async fn mirror(
    session: Session,
    namespace: String,
    name: String,
    folder: Folder,
) -> Result<Infallible> {
    let mut watched = session.config_map("watch job ConfigMaps", &namespace, &name);
    let mut current = watched.next().await?;
    let mut delays = retries();
    loop {
        let marked =
            current.as_ref().filter(|map| map.labels().get("reset").is_some_and(|it| it == "true"));
        let (data, target) =
            (marked.and_then(|map| map.data.clone()).unwrap_or_default(), folder.clone());
        let error = tokio::task::spawn_blocking(move || target.mirror(&data)).await?.err();
        let failed = error.is_some();
        session.link.reader.notice(
            ProblemKind::JobFiles,
            error.map(|error| format!("cannot write the job files in {}: {error}", folder.name)),
        );
        tokio::select! {
            changed = watched.update(&mut current) => changed?,
            () = sleep(delays.jittered()), if failed => {}
        }
    }
}
