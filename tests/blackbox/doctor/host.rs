//! The checks of kubelet, the runtime, the disk and a running agent.

use std::fs;
use std::os::unix::net::UnixListener;

use super::{doctor, put};
use crate::node::*;

fn install(node: &Node, program: &str, version: &str) {
    node.install_script(&format!("/usr/bin/{program}"), &format!("echo '{version}'"));
}

#[tokio::test]
async fn our_own_agent_is_no_rival_and_the_vendors_plugin_is() {
    let node = Node::running(SERVER, &[]).await;
    node.ready().await;
    doctor(&node, &[]).await.has("other-plugin", "pass", &[]).has("agent", "pass", &["8 of 8"]);

    node.succeed("cordon 3 --note fan\x1b[2J").await;
    node.succeed("cordon 5 --note fan\x1b[2J").await;
    let vendors = UnixListener::bind(node.path("plugins/Ascend910.sock")).unwrap();
    (doctor(&node, &[]).await)
        .has("other-plugin", "fail", &["huawei.com/Ascend910 at Ascend910.sock", "DaemonSet"])
        .has("agent", "warn", &["6 of 8", "Ascend910-3, Ascend910-5: ", "uncordon"]);

    drop(vendors);
    let _second = UnixListener::bind(node.path("plugins/Ascend910-0123abcd.sock")).unwrap();
    let _odd = UnixListener::bind(node.path("plugins/ascend\x1b[2J\n.sock")).unwrap();
    let output = node.output("doctor").await;
    let shown = text(&output.stdout);
    assert!(shown.contains("FAIL     other-plugin   two instances of npu-agent"), "{shown}");
    assert!(shown.contains("at ascend [2J .sock") && !shown.contains('\x1b'), "{shown}");
    assert!(!shown.contains("at Ascend910.sock"), "a dead socket is no plugin: {shown}");
    assert!(!output.status.success() && text(&output.stderr).contains("other-plugin"));
}

#[tokio::test]
async fn kubelet_is_missed_only_where_it_is_expected() {
    let mut node = Node::bare(machine_file(SERVER));
    let report = doctor(&node, &[]).await;
    for name in ["kubelet", "pod-resources", "other-plugin", "api-server", "rbac", "clock"] {
        report.has(name, "skipped", &[]);
    }
    assert_eq!(report.0["ok"], true);

    fs::create_dir(node.path("plugins")).unwrap();
    node.start(&[]);
    node.not_ready("kubelet").await;
    (doctor(&node, &[]).await)
        .has("kubelet", "fail", &["No such file", "Start or restart kubelet"])
        .has("pod-resources", "warn", &["--root-dir"])
        .has("agent", "fail", &["not ready"]);
}

#[tokio::test]
async fn a_kubelet_without_the_v1_listing_is_said_to_be_too_old() {
    let mut node = Node::new(SERVER);
    // It answers "unimplemented", as a kubelet before 1.20 does.
    let flag = format!("--pod-resources-socket={}", node.path("plugins/kubelet.sock").display());
    node.start(&[&flag]);
    node.status_when("the cause", |status| {
        status["problems"].to_string().contains("Kubernetes 1.20")
    })
    .await;
    (doctor(&node, &[&flag]).await).has(
        "pod-resources",
        "warn",
        &["Kubernetes 1.20", "Upgrade kubelet"],
    );
}

#[tokio::test]
async fn silent_sockets_and_a_file_that_blocks_cost_only_their_checks() {
    let node = Node::bare(machine_file(SERVER));
    fs::create_dir(node.path("plugins")).unwrap();
    let _silent = ["plugins/kubelet.sock", "admin.sock"]
        .map(|socket| UnixListener::bind(node.path(socket)).unwrap());
    fs::create_dir_all(node.host_path("/etc/kubernetes/pki")).unwrap();
    let pipe = node.host_path("/etc/kubernetes/pki/ca.crt");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    (doctor(&node, &[QUICK_TIMEOUT]).await)
        .has("kubelet", "fail", &["no answer within 2s"])
        .has("agent", "fail", &["no answer within 2s"])
        .has("certificates", "fail", &["dead mount"])
        .has("other-plugin", "pass", &[]);
}

#[tokio::test]
async fn cdi_follows_the_runtimes_version_and_settings() {
    let node = Node::new(SERVER);
    // No driver is needed, and none is quicker.
    let cdi = async |status, words: &[&str]| {
        doctor(&node, &["--inject=cdi", "--driver-library=/dev/null"])
            .await
            .has("cdi", status, words);
    };
    cdi("warn", &["no container runtime"]).await;
    install(&node, "dockerd", "Docker version 27.3.1, build 41ca978");
    cdi("fail", &["docker 27.3.1 has CDI off by default", "daemon.json cannot be seen"]).await;
    put(&node, "/etc/docker/daemon.json", r#"{"features": {"cdi": true}}"#);
    cdi("pass", &[]).await;
    install(&node, "crio", "crio version 1.31.0");
    cdi("pass", &["cri-o 1.31.0"]).await;

    let containerd =
        |version| install(&node, "containerd", &format!("containerd x.io {version} 88"));
    containerd("1.6.20~ds1");
    cdi("fail", &["Upgrade containerd to 1.7"]).await;
    containerd("v2.0.1");
    cdi("pass", &[]).await;
    containerd("v1.7.24");
    put(&node, "/proc/77/comm", "containerd\n");
    put(&node, "/proc/77/cmdline", "containerd\0-c\0/k3s/config.toml\0");
    put(&node, "/k3s/config.toml", "imports = [\r\n 'conf.d/*.toml']\r\n# enable_cdi = true\r\n");
    cdi("fail", &["enable_cdi = true", "/k3s/config.toml"]).await;
    doctor(&node, &[]).await.has("cdi", "skipped", &["has CDI off"]);
    put(&node, "/k3s/conf.d/cdi.toml", "\u{feff}  enable_cdi = true # for NPUs\r\n");
    cdi("pass", &["containerd v1.7.24 has CDI on"]).await;
}

#[tokio::test]
async fn the_disk_is_that_of_the_hosts_root() {
    let node = Node::new(SERVER);
    let absent = format!("--host-root={}", node.path("absent").display());
    let flags = [&absent, "--driver-library=/dev/null"];
    doctor(&node, &flags).await.has("disk", "fail", &["absent", "Set host-root"]);
}
