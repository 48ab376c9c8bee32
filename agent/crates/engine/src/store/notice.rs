//! The problem in `status` that says what was wrong with the state at start, and when it ends.

use std::path::PathBuf;

use anyhow::Result;
use npu_agent_model::{Intervals, format_duration};
use tokio::time::sleep;

use crate::blocking::BlockingWorker;
use crate::problems::ProblemReporter;

#[derive(Default)]
pub struct Notice {
    /// Empty if nothing was wrong.
    pub findings: Vec<String>,
    /// Where the file that was not wholly usable is now.
    pub kept: Option<PathBuf>,
}

impl Notice {
    /// Returns when the notice has ended. Deleting the kept file is how an operator says that they
    /// have seen it.
    pub async fn show(self, problem: ProblemReporter, intervals: Intervals) -> Result<()> {
        if self.findings.is_empty() {
            return Ok(());
        }
        let findings = self.findings.join("; ");
        if let Some(kept) = self.kept {
            let path = kept.display();
            problem.report(Some(format!(
                "{findings}; the original is kept as {path}, and deleting that ends this notice"
            )));
            wait_for_deletion(kept, &intervals).await;
        } else {
            let time = format_duration(intervals.keep_state_notice);
            problem.report(Some(format!("{findings}; this notice ends {time} after the start")));
            sleep(intervals.keep_state_notice).await;
        }
        problem.report(None);
        Ok(())
    }
}

async fn wait_for_deletion(path: PathBuf, intervals: &Intervals) {
    let worker = BlockingWorker::default();
    loop {
        sleep(intervals.store_check).await;
        let path = path.clone();
        if let Ok(Ok(false)) = worker.run(move || path.try_exists()).await {
            return;
        }
    }
}
