//! Tools that hang or flood, and the deadlines.

use super::*;

/// A script's child, which outlasts the script unless its whole group is killed.
const HANG: &str = "sleep 600 & echo $! >>hung; wait";

async fn hung_processes_end(node: &Node) {
    let pids = fs::read_to_string(node.path("hung")).unwrap();
    let runs = |pid| {
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    };
    eventually("the tool to be killed", async || (!pids.lines().any(runs)).then_some(())).await;
}

#[tokio::test]
async fn a_tool_that_hangs_or_floods_is_killed_and_the_other_chips_are_still_asked() {
    let node = start(without_tool(), &[]).await;
    let script = format!(
        "case $* in *'-i 2 -c 0 -t health') {HANG} ;; 'info -l') exec yes ;; *) echo fine ;; esac"
    );
    install_npu_smi(&node, &script);
    put(&node, "/var/log/pods/npu_a_1/npu-agent/0.log", &(".".repeat(3 << 20) + "\nlast\n"));
    let bundle = Bundle::take(&node, QUICK_TIMEOUT).await;
    bundle.lacks("vendor-tools", "-i 2 -c 0 -t health: no answer within 2s");
    bundle.lacks("vendor-tools", "info -l: killed after 64 KiB");
    bundle.has(AFTER, "-i 7 -c 0 -t health\nfine\n");
    assert_eq!(asked(&node).iter().filter(|line| line.contains("-i 2 ")).count(), 1);
    assert_eq!(bundle.file("logs/pod-0.log"), "last\n");
    bundle.has("manifest.json", "\"cut\": true");
    hung_processes_end(&node).await;
}

#[tokio::test]
async fn at_its_timeout_the_bundle_is_written_with_what_it_has() {
    let node = without_tool();
    // A read of this never returns, as on a dead mount.
    nix::unistd::mkfifo(&node.path("faultCode.json"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let bundle = Bundle::take(&node, "--timeout=1s").await;
    bundle.lacks("policy", "--timeout has passed");
    bundle.lacks("doctor", "--timeout has passed");
    bundle.has("settings/in-force.txt", "hot-reset: false");
}

#[tokio::test]
async fn a_bundle_that_is_interrupted_leaves_neither_a_tool_nor_a_file() {
    let node = without_tool();
    install_npu_smi(&node, HANG);
    let mut bundle = node.spawn(&mut node.command(&["bundle", "--output=node.tar.gz"]));
    let hangs = async || fs::read(node.path("hung")).ok().filter(|pid| pid.ends_with(b"\n"));
    eventually("the tool to hang", hangs).await;
    signal(bundle.id().unwrap(), Signal::SIGINT);
    assert!(!bundle.wait().await.unwrap().success() && !node.path("node.tar.gz").exists());
    hung_processes_end(&node).await;
}
