//! Records the agent's usage after each round, and checks that it stays flat while one process lives.

use std::time::Duration;

use super::plan::Restarts;
use super::run::Run;
use super::testbed::STATE_DISK_BYTES;
use super::usage::{self, Resource, Usage};

/// The agent keeps the readings of this long in memory, so it is expected to grow until then.
const WARM_UP: Duration = Duration::from_secs(10 * 60);
/// Growth is judged if one process has lived for this long.
const LONG_ENOUGH: Duration = Duration::from_secs(20 * 60);
/// On a small file system the history may take a quarter.
const HISTORY_LIMIT_KIB: u64 = STATE_DISK_BYTES / 4 / 1024;
const WAITING_EVENTS_LIMIT: u64 = 128;

/// How much a figure may rise and still count as flat. `None` for those that are only shown.
fn allowance(resource: Resource) -> Option<u64> {
    match resource {
        Resource::AnonymousKib | Resource::ChildAnonymousKib => Some(512),
        Resource::Descriptors | Resource::ChildDescriptors => Some(1),
        Resource::ChildThreads => Some(1),
        // Tokio's pool for file work keeps as many threads as have ever been busy at once. A thread
        // that leaked in each round would exceed this.
        Resource::Threads => Some(4),
        Resource::Children | Resource::Files => Some(0),
        Resource::StateKib | Resource::StateTextKib | Resource::OtherKib => Some(8),
        // The kernel decides how much of the binary is resident. The others have fixed limits.
        Resource::ResidentKib | Resource::HistoryKib | Resource::WaitingEvents => None,
    }
}

/// The medians of the first and the last third. A median ignores a round that was unusual.
fn early_and_late(figures: &[u64]) -> (u64, u64) {
    let median = |part: &[u64]| {
        let mut sorted = part.to_vec();
        sorted.sort_unstable();
        sorted[sorted.len() / 2]
    };
    let third = figures.len().div_ceil(3);
    (median(&figures[..third]), median(&figures[figures.len() - third..]))
}

fn is_flat(figures: &[u64], allowance: u64) -> bool {
    let (early, late) = early_and_late(figures);
    late <= early + allowance
}

#[derive(Default)]
pub struct UsageLog {
    /// After the first round.
    first: Option<Usage>,
    /// When the last round that could restart the agent ended, and the agent's PID then.
    last_restart: Option<(Duration, i32)>,
    /// After each later round, with the time since then.
    one_process: Vec<(Duration, Usage)>,
}

impl UsageLog {
    pub fn record(&mut self, run: &Run, restarts: Restarts) {
        let usage = usage::measure(run);
        run.say(&format!("usage {usage}"));
        for (resource, limit) in [
            (Resource::HistoryKib, HISTORY_LIMIT_KIB),
            (Resource::WaitingEvents, WAITING_EVENTS_LIMIT),
        ] {
            let figure = usage.figures[&resource];
            let invariant = format!("{resource:?} stays within its limit");
            run.check(&invariant, figure <= limit, || format!("{figure} is over {limit}"));
        }
        let first = self.first.get_or_insert_with(|| {
            run.say(&format!("the agent's files: {:?}", usage.files));
            usage.clone()
        });
        // A killed agent must leave no file behind but its socket, so this is checked in every round.
        let is_same = usage.figures[&Resource::Files] <= first.figures[&Resource::Files];
        run.check("no files pile up", is_same, || {
            format!("{:?} were {:?}", usage.files, first.files)
        });

        match (restarts, self.last_restart) {
            (Restarts::Never, Some((since, pid))) => {
                run.check("the agent lives on unless it is killed", usage.pid == pid, || {
                    format!("process {pid} has given way to {}", usage.pid)
                });
                self.one_process.push((run.elapsed() - since, usage));
            }
            _ => self.last_restart = Some((run.elapsed(), usage.pid)),
        }
    }

    /// Prints the summary, and then fails if a figure has grown.
    pub fn judge(&self, run: &Run) {
        let lived = self.one_process.last().map_or(Duration::ZERO, |(age, _)| *age);
        let (minutes, rounds) = (lived.as_secs() / 60, self.one_process.len());
        if lived < LONG_ENOUGH {
            println!("Growth is not judged, since one process has lived only {minutes} minutes.");
            return;
        }
        let warm = Vec::from_iter(self.one_process.iter().filter(|(age, _)| *age >= WARM_UP));
        run.check("enough rounds follow the warm-up", warm.len() >= 3, || warm.len().to_string());
        println!("One process has lived through {rounds} rounds in {minutes} minutes.");
        println!("The {} rounds after its warm-up:", warm.len());
        println!(
            "{:>18} {:>11} {:>11} {:>8}",
            "median of the", "first third", "last third", "highest"
        );
        let mut grown = Vec::new();
        for &resource in warm[0].1.figures.keys() {
            let figures = Vec::from_iter(warm.iter().map(|(_, usage)| usage.figures[&resource]));
            let ((early, late), highest) =
                (early_and_late(&figures), figures.iter().max().unwrap());
            println!("{:>18} {early:11} {late:11} {highest:8}", format!("{resource:?}"));
            if allowance(resource).is_some_and(|allowance| !is_flat(&figures, allowance)) {
                grown.push((resource, figures));
            }
        }
        run.check("the agent's usage stays flat", grown.is_empty(), || format!("{grown:?}"));
    }
}

#[test]
fn a_steady_rise_is_growth_and_a_single_peak_is_not() {
    assert!(!is_flat(&[20, 20, 21, 21, 22, 22, 23, 23, 24], 1));
    assert!(is_flat(&[20, 21, 20, 20, 21, 20, 20, 21, 35], 1));
}
