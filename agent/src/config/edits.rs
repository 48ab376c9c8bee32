//! Says in `status` when an edit of the settings file waits for a restart.

use std::sync::Arc;

use anyhow::Result;
use npu_agent_engine::watched_files::Files;
use npu_agent_engine::{ProblemKind, Problems};
use tokio::sync::watch;

use super::load::Origin;

pub struct Edits {
    /// `None` if there is no settings file to watch, as in the demo.
    pub origin: Option<Arc<Origin>>,
}

impl Edits {
    pub async fn watch(
        self,
        mut files: watch::Receiver<Arc<Files>>,
        problems: Problems,
    ) -> Result<()> {
        let settings = problems.reporter(ProblemKind::Restart);
        loop {
            let current = files.borrow_and_update().clone();
            settings.report(self.settings_problem(&current));
            files.changed().await?;
        }
    }

    fn settings_problem(&self, files: &Files) -> Option<String> {
        let origin = self.origin.as_ref()?;
        let contents = files.get(origin.file.path())?;
        let path = origin.file.path().display();
        let running = origin.with_file(origin.from_file.clone()).ok()?;
        let edited = origin.file.parse(contents).and_then(|from_file| origin.with_file(from_file));
        match edited
            .and_then(|edited| edited.tls_config().check().map(|()| running.differences(&edited)))
        {
            Ok(names) if names.is_empty() => None,
            Ok(names) => {
                Some(format!("{path} has changes that need a restart: {}", names.join(", ")))
            }
            Err(error) => Some(format!("{path} would stop the agent's next start: {error:#}")),
        }
    }
}
