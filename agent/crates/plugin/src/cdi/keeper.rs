//! Keeps the specs on disk in step with the chips. They stay when the agent stops, since kubelet
//! asks for the same names whenever it restarts a container.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use npu_hal::DeviceId;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::Spec;
use npu_agent_model::{ReportedHealth, ChipView, Snapshot};
use npu_agent_engine::{ProblemKind, NodeReader};

/// How many polls pass between looks at the files.
pub const POLLS_PER_CHECK: u32 = 5;

/// Whether a runtime would find each chip, or else why not. A chip is absent until the first try.
pub type Entries = BTreeMap<DeviceId, Result<(), String>>;

/// The last spec that was written for each resource.
type Written = BTreeMap<String, Spec>;

pub async fn keep(
    dir: PathBuf,
    mounts: bool,
    reader: NodeReader,
    entries: watch::Sender<Entries>,
) -> Infallible {
    let mut snapshots = reader.snapshot.clone();
    let (mut tried, mut written, mut due) = (Vec::new(), Written::new(), Instant::now());
    loop {
        let snapshot = snapshots.borrow_and_update().clone();
        let wanted = specs(&snapshot, mounts);
        if wanted != tried || due <= Instant::now() {
            let (dir, specs, before) = (dir.clone(), wanted.clone(), written.clone());
            if let Ok(outcome) = spawn_blocking(move || write_all(&dir, specs, before)).await {
                written = outcome.written;
                reader.notice(ProblemKind::Cdi, outcome.problem);
                entries
                    .send_if_modified(|known| std::mem::replace(known, outcome.entries) != *known);
            }
            (tried, due) = (wanted, Instant::now() + reader.timing.poll_interval * POLLS_PER_CHECK);
        }
        tokio::select! {
            Ok(()) = snapshots.changed() => {}
            () = sleep_until(due) => {}
        }
    }
}

/// A partition is in its chip's spec, and takes that chip out of `all`.
fn specs(snapshot: &Snapshot, mounts: bool) -> Vec<Spec> {
    let in_all = |chip: &ChipView| chip.reported != ReportedHealth::Unknown && !chip.is_split();
    let chips = snapshot.chips.iter().map(|chip| (&*chip.device, in_all(chip)));
    let mut specs = Spec::of_chips(chips, mounts);
    for spec in &mut specs {
        let kind = spec.kind().to_owned();
        for view in snapshot.chips_of(&kind).flat_map(|chip| &chip.partitions) {
            spec.add(&view.partition.id.0, &view.partition.access, mounts);
        }
    }
    specs
}

struct Outcome {
    written: Written,
    entries: Entries,
    problem: Option<String>,
}

fn write_all(dir: &Path, specs: Vec<Spec>, mut written: Written) -> Outcome {
    let (mut entries, mut problem) = (Entries::new(), None);
    for spec in specs {
        let path = spec.path_in(dir);
        let result = spec.write(&path).map_err(|error| format!("{error:#}"));
        // After a failure the older file may still be there, and serves the chips that it names.
        let older = written.get(spec.kind()).filter(|it| result.is_err() && it.is_at(&path));
        for name in spec.names() {
            let served = older.is_some_and(|it| it.names().any(|known| known == name));
            entries.insert(DeviceId(name.to_owned()), if served { Ok(()) } else { result.clone() });
        }
        match result {
            Ok(()) => drop(written.insert(spec.kind().to_owned(), spec)),
            Err(why) => problem = Some(why),
        }
    }
    Outcome { written, entries, problem }
}
