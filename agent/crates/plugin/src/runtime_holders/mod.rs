//! Asks the container runtime who has the chips that kubelet does not account for. The answer is
//! only shown: see [`npu_agent_engine::ShownSnapshot`].

mod coverage;
mod matching;

use std::convert::Infallible;
use std::path::PathBuf;

use npu_agent_api::runtime::{ContainerLister, Listing, Sockets};
use npu_agent_engine::clock::until_tick;
use npu_agent_engine::{EngineHandle, NodeReader, ProblemKind};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::info;

pub use self::coverage::Coverage;
use crate::config::PluginConfig;

/// The holders are dropped after this many failures in a row. A restart of the runtime causes
/// fewer, so metrics keep their pod labels through one.
const FAILURES_TO_GIVE_UP: u32 = 3;

/// `coverage` is that of kubelet's latest listing.
pub async fn watch_runtime(
    config: &PluginConfig,
    engine: &EngineHandle,
    reader: &NodeReader,
    mut coverage: watch::Receiver<Coverage>,
) -> Infallible {
    if config.runtime_sockets.is_empty() {
        return std::future::pending().await;
    }
    let sockets = Sockets::new(&config.host_root, config.runtime_sockets.clone());
    let mut lister = ContainerLister::new(sockets);
    let problem = engine.problems.reporter(ProblemKind::Runtime);
    let mut logged_socket = PathBuf::new();
    let mut failures = 0_u32;
    loop {
        let covered = *coverage.borrow_and_update();
        let needed = coverage::needs_runtime(covered, reader);
        match matching::list_variable(&reader.current()).filter(|_| needed) {
            None => {
                failures = 0;
                lister.disconnect();
                engine.activity.set_runtime_holders(None);
                problem.report(None);
            }
            Some(variable) => match lister.list(&variable).await {
                Ok(listing) => {
                    failures = 0;
                    let holders = matching::holders(&listing.containers, &reader.current());
                    // If it describes no container at all, an empty list would be a false answer.
                    let is_blind = listing.containers.is_empty() && listing.unreadable > 0;
                    engine.activity.set_runtime_holders((!is_blind).then_some(holders));
                    problem.report(unreadable_problem(&listing));
                    if logged_socket != listing.socket {
                        logged_socket = listing.socket;
                        info!(socket = %logged_socket.display(), "asking the container runtime for pods");
                    }
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    if failures >= FAILURES_TO_GIVE_UP {
                        engine.activity.set_runtime_holders(None);
                        problem.report(Some(format!("cannot ask the container runtime: {error}")));
                    }
                }
            },
        }
        let wait = until_tick(reader.timing.intervals().pod_resources_listing);
        let _ = timeout(wait, coverage.changed()).await;
    }
}

fn unreadable_problem(listing: &Listing) -> Option<String> {
    (listing.unreadable > 0).then(|| {
        format!(
            "{} does not give the devices of some containers; under Docker, runtime-sockets must \
             have the socket of its containerd too",
            listing.socket.display()
        )
    })
}
