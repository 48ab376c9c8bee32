//! Reads the policy and settings files again and again, away from the runtime's thread.
//!
//! A read of a dead mount may never return. The files are read one after another, so at most one
//! read is stuck, and that file counts as unreadable until it answers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use npu_agent_model::Timing;
use npu_hal::Host;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::blocking::BlockingWorker;
use crate::clock::until_tick;
use crate::text_file::{self, Contents, READ_LIMIT};

/// What each file holds, by [`Location::path`]. A file that has not been read yet is left out.
pub type Files = BTreeMap<PathBuf, Contents>;

#[derive(Clone)]
pub enum Location {
    Own(PathBuf),
    /// A path of the host, whose links are followed from the host's root.
    OnHost {
        root: PathBuf,
        path: &'static str,
    },
}

impl Location {
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Own(path) => path.clone(),
            Self::OnHost { root, path } => root.join(path.trim_start_matches('/')),
        }
    }

    fn read(&self) -> Contents {
        match self {
            Self::Own(path) => text_file::read(path),
            Self::OnHost { root, path } => {
                Host::new(root).locate(path).as_deref().map_or(Ok(None), text_file::read)
            }
        }
    }
}

/// Reads the files once, for a command. It stops at the first that does not answer.
pub fn read_once(locations: impl IntoIterator<Item = Location>) -> Files {
    let mut files = Files::new();
    for location in locations {
        let path = location.path();
        match text_file::within_limit(move || location.read()) {
            Some(contents) => files.insert(path, contents),
            None => {
                files.insert(path, stuck());
                break;
            }
        };
    }
    files
}

fn stuck() -> Contents {
    Err(format!(
        "{}, and no other policy or settings file is read meanwhile",
        text_file::no_answer()
    ))
}

pub struct WatchedFiles {
    locations: Vec<Location>,
    timing: Timing,
    worker: BlockingWorker,
    published: watch::Sender<Arc<Files>>,
}

impl WatchedFiles {
    /// The receiver first changes when every file has been read, or when one read is stuck.
    pub fn new(locations: Vec<Location>, timing: Timing) -> (Self, watch::Receiver<Arc<Files>>) {
        let (published, files) = watch::channel(Arc::default());
        (Self { locations, timing, worker: BlockingWorker::new(READ_LIMIT), published }, files)
    }

    pub async fn run(self) -> Result<()> {
        self.published.send_replace(Arc::new(self.read_all().await));
        loop {
            sleep(until_tick(self.timing.intervals().policy_files_check)).await;
            let files = self.read_all().await;
            if files == **self.published.borrow() {
                continue;
            }
            // A change must last for one poll. A file that an editor has half written may well be
            // valid, and switch a rule off.
            sleep(self.timing.poll_interval).await;
            if files == self.read_all().await {
                self.published.send_replace(Arc::new(files));
            }
        }
    }

    async fn read_all(&self) -> Files {
        let mut files = Files::new();
        for location in self.locations.clone() {
            let path = location.path();
            let on_late = |_| self.publish_stuck(&path, &files);
            let read = self.worker.run_to_end(move || location.read(), on_late).await;
            let contents = read.unwrap_or_else(|error| Err(error.to_string()));
            files.insert(path, contents);
        }
        files
    }

    /// At start this also publishes the files that were read before the stuck one.
    fn publish_stuck(&self, path: &Path, read_so_far: &Files) {
        let mut files = read_so_far.clone();
        files.extend(Files::clone(&self.published.borrow()));
        files.insert(path.to_owned(), stuck());
        self.published.send_replace(Arc::new(files));
    }
}
