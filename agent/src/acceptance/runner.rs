//! Starts a keeper for each test that the snapshot orders, and tells the core how it went.

use std::convert::Infallible;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{Input, ProgramEnd, TestOrder, TestReport};
use npu_hal::DeviceId;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::sleep;
use tracing::info;

use super::keeper::{Message, Target};
use super::processes::descends_from;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_MESSAGE_BYTES: u64 = 64 << 10;

pub async fn run_tests(target: Target, engine: EngineHandle, reader: NodeReader) -> Result<()> {
    let mut snapshots = reader.snapshot.clone();
    let mut last_number = None;
    loop {
        let order = snapshots.borrow_and_update().test.clone();
        let Some(order) = order.filter(|order| Some(order.number) != last_number) else {
            snapshots.changed().await?;
            continue;
        };
        last_number = Some(order.number);
        let report = run_test(&target, &order, &engine, &reader).await.unwrap_or_else(|error| {
            let end = ProgramEnd::NoStatus(format!("{error:#}"));
            TestReport::Ended { end, output: String::new() }
        });
        engine.send([Input::Test(report)]).await;
    }
}

async fn run_test(
    target: &Target,
    order: &TestOrder,
    engine: &EngineHandle,
    reader: &NodeReader,
) -> Result<TestReport> {
    if order.stop {
        bail!("the test was stopped before it started");
    }
    let program = target.program.display().to_string();
    info!(chip = order.chip.0, logical_id = order.logical.0, program, "acceptance test started");
    let mut keeper = start_keeper(target, order).context("cannot start the test's keeper")?;
    let (Some(pid), Some(input), Some(messages)) =
        (keeper.id(), keeper.stdin.take(), keeper.stdout.take())
    else {
        bail!("the test's keeper has no pipes");
    };
    let pid = Pid::from_raw(pid.cast_signed());
    let report = tokio::select! {
        report = read_report(messages) => report,
        never = stop_when_ordered(input, reader) => match never {},
        never = report_other_process(pid, &order.chip, engine, reader) => match never {},
    };
    let status = keeper.wait().await?;
    report.with_context(|| format!("the test's keeper ended ({status})"))
}

/// The keeper is not killed when it is dropped, since it must outlive the agent to kill the test.
fn start_keeper(target: &Target, order: &TestOrder) -> std::io::Result<Child> {
    // This path still works after the file has been replaced, so both ends are one version.
    Command::new("/proc/self/exe")
        .arg0("npu-agent")
        .args(["keep-test", "--"])
        .args([&target.host_root, &target.program])
        .env_clear()
        .env("PATH", PATH)
        .env("NPU_PHYSICAL_ID", order.physical.0.to_string())
        .env("NPU_LOGICAL_ID", order.logical.0.to_string())
        .env("NPU_DEVICE_ID", &order.chip.0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        // A signal to the agent's group must not kill the keeper along with it.
        .process_group(0)
        .spawn()
}

/// `None` if the keeper died. Its program's process group is then all that can be found and killed.
async fn read_report(messages: ChildStdout) -> Option<TestReport> {
    let mut lines = BufReader::new(messages.take(MAX_MESSAGE_BYTES)).lines();
    let mut group = None;
    while let Ok(Some(line)) = lines.next_line().await {
        match serde_json::from_str(&line) {
            Ok(Message::Started(leader)) => group = Some(Pid::from_raw(leader)),
            Ok(Message::Ended { end, output }) => return Some(TestReport::Ended { end, output }),
            Err(_) => {}
        }
    }
    if let Some(group) = group {
        let _ = killpg(group, Signal::SIGKILL);
    }
    None
}

async fn stop_when_ordered(keepers_input: ChildStdin, reader: &NodeReader) -> Infallible {
    let mut snapshots = reader.snapshot.clone();
    // This fails only when the agent stops, which stops the test too.
    let _ = snapshots.wait_for(|now| now.test.as_ref().is_none_or(|order| order.stop)).await;
    drop(keepers_input);
    std::future::pending().await
}

/// Nothing keeps a job that kubelet did not start off a withheld chip, and a test would disturb it.
async fn report_other_process(
    keeper: Pid,
    chip: &DeviceId,
    engine: &EngineHandle,
    reader: &NodeReader,
) -> Infallible {
    loop {
        sleep(reader.timing.poll_interval).await;
        let is_other =
            |pid: &u32| descends_from(keeper, Pid::from_raw(pid.cast_signed())) == Some(false);
        if let Some(pid) = listed_pids(chip, reader).into_iter().find(is_other) {
            engine.send([Input::Test(TestReport::OtherProcess(pid))]).await;
            return std::future::pending().await;
        }
    }
}

fn listed_pids(chip: &DeviceId, reader: &NodeReader) -> Vec<u32> {
    let readings = reader.readings.borrow();
    let fresh = readings.fresh(chip, &reader.timing, reader.clock.now().at);
    fresh.processes().unwrap_or_default().iter().map(|process| process.pid).collect()
}
