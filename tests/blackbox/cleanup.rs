//! `cleanup` on the host. Its work in the API server is in the cluster tests.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;

use crate::node::{Node, SERVER};

const CLEANUP: &str = "cleanup --cdi-dir=cdi --job-files-root=user";

fn put(node: &Node, file: &str) {
    fs::create_dir_all(node.path(file).parent().unwrap()).unwrap();
    fs::write(node.path(file), "").unwrap();
}

#[tokio::test]
async fn cleanup_waits_for_the_agent_and_its_pods_then_removes_only_what_is_ours() {
    let mut node = Node::running(SERVER, &[]).await;
    node.admit("job", 1).await;
    node.succeed("cordon 3").await;
    let ours = [
        "cdi/npu-agent.json",
        "plugins/npu-agent/state.json",
        "state/state.json.before-drop-in",
        "state/state.json.damaged-1",
        "state/history/die-A-0.v2.jsonl",
        "user/restore/reset/default.reset-config-a/reset.json",
        "user/cluster-info/datatrace-config/default.data-trace-a/profilingSwitch",
    ];
    let theirs = [
        "cdi/other.json",
        "elsewhere/reset.json",
        "plugins/Ascend910.sock",
        "state/notes",
        "state/history/notes",
        "user/restore/reset/default.reset-config-a/checkpoint",
        "user/restore/reset/other/reset.json",
    ];
    ours.iter().chain(&theirs).for_each(|file| put(&node, file));
    symlink(node.path("elsewhere"), node.path("user/restore/reset/default.reset-config-b"))
        .unwrap();

    let refusal = node.fail(CLEANUP).await;
    assert!(refusal.contains(&format!("PID {}", node.pid())), "{refusal}");
    let refusal = node.fail(&format!("{CLEANUP} --state-dir=another")).await;
    assert!(refusal.contains("an agent is running"), "{refusal}");

    let endpoint = node.kubelet.view().borrow().plugins.values().next().unwrap().endpoint.clone();
    node.stop(Signal::SIGKILL).await;
    let refusal = node.fail(CLEANUP).await;
    assert!(refusal.contains("pods still use NPUs here: default/job"), "{refusal}");
    node.kubelet.remove("job");
    node.kubelet.record("other", "example.com/gpu", vec!["0".into()]);
    let refusal = node.fail(&format!("{CLEANUP} --node-name=node")).await;
    assert!(refusal.contains("nothing was removed: the API server"), "{refusal}");

    let refusal = node.fail(CLEANUP).await;
    assert!(refusal.contains("give node-name"), "{refusal}");
    let refusal = node.fail(&format!("{CLEANUP} --pod-resources-socket=moved")).await;
    assert!(refusal.contains("kubelet has no moved"), "{refusal}");
    let host_only = format!("{CLEANUP} --kubelet=false");
    let vendor = std::os::unix::net::UnixListener::bind(node.path("plugins/npu.sock")).unwrap();
    let refusal = node.fail(&host_only).await;
    assert!(refusal.contains("another plugin serves the chips"), "{refusal}");
    drop(vendor);

    let socket = format!("plugins/{endpoint}");
    let ours = [
        &ours[..],
        &["state/state.json", "state/state.json.new", "state/holder", "admin.sock", &socket],
    ]
    .concat();
    let present = |files: &[&str]| files.iter().filter(|file| node.path(file).exists()).count();
    assert_eq!(present(&ours), ours.len());
    let report = node.succeed(&host_only).await;
    assert_eq!((present(&ours), present(&theirs)), (0, theirs.len()), "{report}");
    assert_eq!(report.lines().count(), ours.len(), "{report}");
    assert_eq!(node.succeed(&host_only).await, "Nothing to remove\n");
}
