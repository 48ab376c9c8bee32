//! A write that hangs, and how often the state is written in a storm of faults.

use std::fs;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use npu_hal::{Assertion, Severity};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{crash_and_start, no_problems, stored};
use crate::dra::{Cluster, claim};
use crate::node::*;

const HANG: &str = "has not answered for 5s";
const HARMLESS: u32 = 0x8081_8200;
const HARMFUL: u32 = 0x80E0_1801;

/// The next write blocks until the pipe, which stays at `pipe`, is opened for reading.
fn hang_writes(node: &Node) {
    mkfifo(&node.path("pipe"), Mode::S_IRWXU).unwrap();
    fs::hard_link(node.path("pipe"), node.path("link")).unwrap();
    fs::rename(node.path("link"), node.path("state/state.json.new")).unwrap();
}

#[tokio::test]
async fn a_hung_write_fails_all_who_wait_and_no_other_starts_until_it_returns() {
    let mut cluster = Cluster::new(SERVER).await;
    cluster.start(&[]).await;
    cluster.allocate("job", &["ascend910-4"], json!([]));
    let node = &cluster.node;
    node.succeed("cordon 0").await;
    hang_writes(node);
    let (command, lease) = tokio::join!(node.fail("cordon 1"), cluster.prepare(claim("job")));
    assert!(command.contains("not stored") && command.contains(HANG), "{command}");
    assert!(lease.unwrap_err().contains(HANG));
    assert!(node.fail("reset 2").await.contains(HANG));

    // From here on a second write would succeed.
    fs::remove_file(node.path("state/state.json.new")).unwrap();
    node.polls(12).await;
    node.problem(HANG).await;
    assert_eq!(node.metrics().await.node("npu_agent_state_stored"), Some(0.0));

    fs::read(node.path("pipe")).unwrap();
    no_problems(node).await;
    assert!(stored(node)["memory"]["chips"][1]["record"]["cordon"].is_object());
    cluster.prepare(claim("job")).await.unwrap();
}

#[tokio::test]
async fn a_hung_disk_shows_without_any_change_and_does_not_hold_up_the_end() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 0").await;
    hang_writes(&node);
    node.problem(HANG).await;
    assert!(node.stop(Signal::SIGTERM).await.success());
}

/// Lets a code come and go 100 times a second. Returns how many files were written, and the seconds
/// that it took.
async fn flap(node: &Node, code: u32, severity: Severity) -> (usize, usize) {
    let watch = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    // The kernel would merge equal events that follow each other.
    let events = AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CLOSE_WRITE;
    watch.add_watch(&node.path("state"), events).unwrap();
    let began = Instant::now();
    for assertion in [Assertion::Raised, Assertion::Recovered].into_iter().cycle().take(500) {
        node.machine.emit(3, code, severity, assertion).unwrap();
        sleep(Duration::from_millis(5)).await;
    }
    let seen = std::iter::from_fn(|| watch.read_events().ok()).flatten();
    let writes = seen.filter(|event| event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE)).count();
    (writes, began.elapsed().as_secs() as usize + 1)
}

#[tokio::test]
async fn a_storm_is_written_seldom_and_the_separation_in_it_at_once() {
    let mut node = Node::running(SERVER, &["--poll-interval=1s"]).await;
    let (writes, seconds) = flap(&node, HARMLESS, Severity::Minor).await;
    assert!((1..=12 + seconds).contains(&writes), "{writes} writes in {seconds} s");
    let (writes, seconds) = flap(&node, HARMFUL, Severity::Critical).await;
    assert!((1..=24 + 2 * seconds).contains(&writes), "{writes} writes in {seconds} s");

    // Asking for the status would have the state written.
    crash_and_start(&mut node).await;
    let is_separated = |status: &serde_json::Value| {
        status["chips"][3]["reasons"].to_string().contains(r#""kind":"separation""#)
    };
    node.status_when("the separation", is_separated).await;
}
