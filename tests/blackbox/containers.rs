//! `container-recovery`, on a simulated Docker. `tests/cluster/slow/containers.rs` has real runtimes.

mod docker;

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use self::docker::Docker;
use crate::doctor::doctor;
use crate::node::*;
use crate::repair::resets;

const HOST: [&str; 4] =
    ["--kubelet=false", "--hot-reset", "--reset-idle=200ms", "--evict-delay=100ms"];
const GROUP: &str = "--container-recovery=group";
const FAULT: &str = "raise 3 80E18000";

async fn host(machine: &str, flags: &[&str]) -> (Node, Docker) {
    let mut node = Node::bare(machine_file(machine));
    node.remove_tool();
    node.mock("boot-time 100ms").await;
    let docker = Docker::serve(&node);
    node.start(&[&HOST, flags].concat());
    node.reasons(3, &[]).await;
    (node, docker)
}

async fn recovery_says(node: &Node, words: &str) -> Value {
    let says = |status: &Value| status["container_recovery"].to_string().contains(words);
    node.status_when(words, says).await["container_recovery"].take()
}

async fn has_done(docker: &Docker, action: &str) {
    let done = async || docker.actions().iter().any(|done| done == action).then_some(());
    eventually(action, done).await;
}

#[tokio::test]
async fn the_containers_of_a_group_are_stopped_for_its_reset_and_started_in_their_order() {
    let (node, docker) = host(SERVER, &[GROUP]).await;
    docker.run("privileged", Some(1), |it| it["HostConfig"]["Privileged"] = true.into());
    docker.run("job", Some(3), |_| {});
    docker.run("variable", None, |it| it["Config"]["Env"] = json!(["ASCEND_VISIBLE_DEVICES=4-5"]));
    docker.run("cdi", None, |it| {
        let ids = ["huawei.com/Ascend910=Ascend910-6"];
        it["HostConfig"]["DeviceRequests"] = json!([{"Driver": "cdi", "DeviceIDs": ids}]);
    });
    docker.run("monitor", None, |it| {
        it["HostConfig"]["Privileged"] = true.into();
        it["HostConfig"]["Devices"] = json!([{"PathOnHost": "/dev/davinci3"}]);
    });
    docker.run("database", None, |_| {});
    node.polls(10).await;
    assert_eq!(docker.records().requests, 0, "the runtime is not asked while all is well");

    node.mock(FAULT).await;
    let restarted = [("outcome", "restarted")];
    let page = node
        .metrics_when("four restarts", |page| {
            page.find("npu_agent_container_recoveries_total", &restarted)
                .is_some_and(|it| it.value == 4.0)
        })
        .await;
    assert_eq!(page.node("npu_agent_containers_stopped"), Some(0.0));
    let mut actions = docker.actions();
    actions[1..4].sort();
    assert_eq!(actions[..4], ["stop job", "stop cdi", "stop privileged", "stop variable"]);
    assert_eq!(actions[4..], ["start privileged", "start job", "start variable", "start cdi"]);
    assert!(matches!(&resets(&node)[..], [reset] if reset.victims.is_empty()));
    let status = node.succeed("status").await;
    assert!(
        status.lines().any(|line| line.split_whitespace().eq(["job", "docker", "restarted"])),
        "{status}"
    );
    assert_eq!(node.log().matches("container started again").count(), 4);
}

#[tokio::test]
async fn with_chip_nothing_is_stopped_until_the_rest_of_the_group_is_free() {
    let (node, docker) = host("atlas-800-9000", &["--container-recovery=chip"]).await;
    docker.run("job", Some(3), |_| {});
    docker.run("elsewhere", Some(4), |_| {});
    docker.run("neighbour", Some(2), |_| {});
    docker.run("temporary", Some(1), |it| it["HostConfig"]["AutoRemove"] = true.into());
    node.mock("add-process 0 4242").await;
    node.status_when("the process", |status| {
        status["chips"][0]["readings"]["pids"] == json!([4242])
    })
    .await;
    node.mock(FAULT).await;
    recovery_says(&node, "process 4242, which is in no container").await;
    assert_eq!(node.metrics().await.node("npu_agent_container_recovery_blocked"), Some(1.0));
    node.mock("end-process 0").await;
    recovery_says(&node, "temporary uses Ascend910-1, and would be removed").await;
    docker.remove("temporary");
    recovery_says(&node, "neighbour uses Ascend910-2").await;
    assert!(node.succeed("status").await.contains("No containers are stopped for Ascend910-3"));
    assert!(docker.actions().is_empty());
    // The agent takes a container for its own if the two have the same mount namespace.
    fs::create_dir_all(node.host_path("/proc/5002/ns")).unwrap();
    let ours = fs::read_link("/proc/self/ns/mnt").unwrap();
    std::os::unix::fs::symlink(ours, node.host_path("/proc/5002/ns/mnt")).unwrap();
    recovery_says(&node, "neighbour uses Ascend910-2, and is the agent's own").await;
    docker.remove("neighbour");
    recovery_says(&node, "restarted").await;
    assert_eq!(docker.actions(), ["stop job", "start job"]);
}

#[tokio::test]
async fn a_killed_agent_finishes_even_with_the_setting_off_and_tries_a_start_again() {
    let (mut node, docker) = host(SERVER, &[GROUP]).await;
    docker.run("job", Some(3), |_| {});
    docker.records().unanswered = Some("stop job");
    docker.records().refused = Some("start job");
    node.mock(FAULT).await;
    has_done(&docker, "stop job").await;
    node.stop(Signal::SIGKILL).await;

    node.start(&HOST);
    recovery_says(&node, "restarted").await;
    assert_eq!(docker.actions(), ["stop job", "start job"]);
    assert_eq!(resets(&node).len(), 1);
    assert!(node.log().contains("no such  [31mdevice"));
}

#[tokio::test]
async fn a_container_waits_for_the_acceptance_test_and_a_removed_one_is_forgotten() {
    let flags = [GROUP, "--acceptance-test=/opt/accept", "--boot-grace=10ms"];
    let (node, docker) = host("atlas-800i-a2", &flags).await;
    let (began, pass) = (node.path("began"), node.path("pass"));
    let script =
        format!("touch {}\nuntil [ -e {} ]; do sleep 0.1; done", began.display(), pass.display());
    node.install_script("/opt/accept", &script);
    docker.run("job", Some(3), |_| {});
    docker.run("removed", Some(3), |_| {});
    node.mock(FAULT).await;
    eventually("the test", async || began.exists().then_some(())).await;
    docker.remove("removed");
    let recovery = recovery_says(&node, "removed or replaced").await;
    assert_eq!(recovery["containers"][0]["state"], "stopped");
    fs::write(pass, "").unwrap();
    recovery_says(&node, "restarted").await;
    assert_eq!(docker.actions()[2..], ["start job"]);
}

#[tokio::test]
async fn nothing_is_stopped_beside_kubernetes_or_on_a_list_that_cannot_be_trusted() {
    let (node, docker) = host(SERVER, &[GROUP]).await;
    docker.run("job", Some(3), |_| {});
    docker.run("pod", None, |it| it["Config"]["Labels"] = json!({"io.kubernetes.pod.uid": "1"}));
    node.mock(FAULT).await;
    let recovery = recovery_says(&node, "belongs to Kubernetes").await;
    assert_eq!(recovery["refusal"], "container pod belongs to Kubernetes");

    let lists = [
        ("{".to_owned(), "its list is malformed"),
        (json!([{"Id": "../../info"}]).to_string(), "id is malformed"),
        (" ".repeat(9 << 20), "length limit exceeded"),
    ];
    for (list, why) in lists {
        docker.records().listing = Some(list);
        recovery_says(&node, why).await;
    }

    fs::create_dir_all(node.path("plugins")).unwrap();
    fs::write(node.path("plugins/kubelet_internal_checkpoint"), "").unwrap();
    recovery_says(&node, "kubelet_internal_checkpoint").await;
    docker.remove("pod");
    docker.records().listing = None;
    node.polls(20).await;
    assert!(docker.actions().is_empty());
}

#[tokio::test]
async fn the_setting_needs_kubelet_off_and_doctor_checks_the_runtime() {
    let node = Node::bare(machine_file(SERVER));
    assert!(node.fail("run --container-recovery=chip").await.contains("needs kubelet off"));
    fs::write(node.path("settings.yaml"), "container-recovery: group\n").unwrap();
    let output = node.output("check-config settings.yaml").await;
    let said = text(&output.stdout) + &text(&output.stderr);
    assert!(!output.status.success() && said.contains("needs kubelet off"), "{said}");

    let flags = [&HOST[..], &[GROUP]].concat();
    doctor(&node, &flags).await.has("containers", "fail", &["no socket", "runtime-sockets"]);
    let docker = Docker::serve(&node);
    docker.run("job", None, |_| {});
    doctor(&node, &flags).await.has("containers", "pass", &["/run/docker.sock", "containers: 1"]);
}
