//! Keeps one CDI spec on disk for each prepared claim. They stay when the agent stops, since
//! kubelet asks for the same names whenever it restarts a container.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::unit;
use crate::cdi::{POLLS_PER_CHECK, Spec, qualified_name};
use crate::config::Settings;
use npu_agent_model::{Lease, Extent, Snapshot};
use npu_agent_engine::{ProblemKind, NodeReader};

const KIND: &str = "npu.huawei.com/claim";
const FILE_PREFIX: &str = "npu-agent-claim-";

#[derive(Clone)]
pub struct Specs {
    /// Locked while it is changed, so that an older snapshot cannot undo a newer one's work.
    dir: Arc<Mutex<PathBuf>>,
    mounts: bool,
    reader: NodeReader,
}

/// By the claim's uid: whether a runtime would find its spec, or else why not.
type Outcomes = BTreeMap<String, Result<(), String>>;

fn file(dir: &Path, uid: &str) -> PathBuf {
    dir.join(format!("{FILE_PREFIX}{uid}.json"))
}

fn entry(uid: &str, device: &str) -> String {
    format!("{uid}-{device}")
}

/// What kubelet asks the runtime for.
pub fn name(uid: &str, device: &str) -> String {
    qualified_name(KIND, &entry(uid, device))
}

impl Specs {
    pub fn new(settings: &Settings, reader: &NodeReader) -> Self {
        let dir = Arc::new(Mutex::new(settings.cdi_dir.clone()));
        Self { dir, mounts: settings.driver_mounts, reader: reader.clone() }
    }

    /// Only the end of a claim removes its file. Its pod may run on though our state was lost.
    pub async fn remove(&self, uid: &str) -> Result<()> {
        let dir = self.dir.clone().lock_owned().await;
        let path = file(&dir, uid);
        let removed = spawn_blocking(move || match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        });
        removed.await?
    }

    /// Writes the files of the leases that there are now.
    pub async fn sync(&self) -> Outcomes {
        let dir = self.dir.clone().lock_owned().await;
        let (snapshot, mounts) = (self.reader.current(), self.mounts);
        let synced = spawn_blocking(move || sync(&dir, &snapshot, mounts)).await;
        let (outcomes, problem) = synced.unwrap_or_default();
        self.reader.notice(ProblemKind::Cdi, problem);
        outcomes
    }

    pub async fn keep(self) -> Result<Infallible> {
        let mut snapshots = self.reader.snapshot.clone();
        let (mut tried, mut due) = (Vec::new(), Instant::now());
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            let each =
                unit::claims(&snapshot).map(|lease| spec(lease, &snapshot, self.mounts).ok());
            let wanted = Vec::from_iter(each);
            if wanted != tried || due <= Instant::now() {
                self.sync().await;
                let interval = self.reader.timing.poll_interval * POLLS_PER_CHECK;
                (tried, due) = (wanted, Instant::now() + interval);
            }
            timeout_at(due, snapshots.changed()).await.unwrap_or(Ok(()))?;
        }
    }
}

fn spec(lease: &Lease, snapshot: &Snapshot, mounts: bool) -> Result<Spec> {
    let mut entries = Vec::new();
    for device in lease.notes.keys() {
        let access = unit::find(snapshot, device).and_then(|unit| unit.access(lease));
        let access = access.with_context(|| format!("{device} of {} is missing", lease.owner))?;
        entries.push((entry(lease.owner.uid(), device), access));
    }
    Ok(Spec::new(KIND, entries.iter().map(|(name, it)| (name.as_str(), vec![*it])), mounts))
}

/// Also gives the last failure to change a file.
fn sync(dir: &Path, snapshot: &Snapshot, mounts: bool) -> (Outcomes, Option<String>) {
    let (mut outcomes, mut problem) = (Outcomes::new(), None);
    for lease in unit::claims(snapshot) {
        let path = file(dir, lease.owner.uid());
        let written = spec(lease, snapshot, mounts).and_then(|spec| {
            spec.write(&path).inspect_err(|error| problem = Some(format!("{error:#}")))
        });
        // An earlier file still serves whole chips. A partition's number may be another's by now.
        let chips = lease.items.iter().filter(|it| it.extent == Extent::Whole).count();
        let serves = || (chips == lease.notes.len() && path.is_file()).then_some(());
        let outcome = written.or_else(|why| serves().ok_or(format!("{why:#}")));
        outcomes.insert(lease.owner.uid().to_owned(), outcome);
    }
    (outcomes, problem)
}
