//! Reads and records golden files.
//!
//! `insta` does not fit here: it demands equality, and these tests must allow additions.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::facts::Facts;
use crate::node::PATIENCE;

const PAUSE: Duration = Duration::from_millis(100);
/// Longer than the slowest group of readings takes to appear at the tests' poll interval.
const SETTLING_TIME: Duration = Duration::from_secs(5);

pub fn is_recording() -> bool {
    std::env::var_os("RECORD_RELEASE").is_some()
}

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/blackbox/released/golden").join(name)
}

pub fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
}

pub fn write(name: &str, contents: &str) {
    let file = path(name);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, contents).unwrap();
}

/// Fails with the facts that are gone, and with the new ones that may have replaced them.
pub fn assert_kept(name: &str, released: &Facts, current: &Facts) {
    assert!(!released.is_empty(), "{name} is empty");
    let gone: Vec<_> = released.difference(current).collect();
    let new: Vec<_> = current.difference(released).collect();
    assert!(gone.is_empty(), "{name}: gone or changed: {gone:#?}\nnew: {new:#?}");
}

/// Observes until every line of the golden file has been seen, since readings arrive one by one.
pub async fn check(name: &str, observe: impl AsyncFn() -> Facts) {
    if is_recording() {
        return record(name, observe).await;
    }
    let released: Facts = read(name).lines().map(str::to_owned).collect();
    let deadline = Instant::now() + PATIENCE;
    let mut seen = observe().await;
    while !released.is_subset(&seen) && Instant::now() < deadline {
        sleep(PAUSE).await;
        seen.extend(observe().await);
    }
    assert_kept(name, &released, &seen);
}

/// Writes the facts once they have stopped changing.
async fn record(name: &str, observe: impl AsyncFn() -> Facts) {
    let mut facts = observe().await;
    let mut changed_at = Instant::now();
    while changed_at.elapsed() < SETTLING_TIME {
        sleep(PAUSE).await;
        let latest = observe().await;
        if latest != facts {
            facts = latest;
            changed_at = Instant::now();
        }
    }
    let lines: String = facts.into_iter().map(|fact| fact + "\n").collect();
    write(name, &lines);
}
