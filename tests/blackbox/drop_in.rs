//! The binary under the names of the vendor's two programs.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;
use tokio::process::Command;

use crate::allocation::allocate;
use crate::api_server::{ApiServer, Flaws};
use crate::cadence::{HEALTH, VNPUS, ratio};
use crate::node::*;
use crate::page::Page;

const HEALTHZ: &str = "--enable-healthz=true --healthz-address=127.0.0.1:0";
const EXPORTER: &str = "npu-exporter -ip 127.0.0.1 -port=0";

/// As in the vendor's pods, nothing says where the state and the admin socket go.
fn command(node: &Node, line: &str) -> Command {
    let mut words = line.split(' ');
    let link = node.path(words.next().unwrap());
    if !link.exists() {
        symlink(BINARY, &link).unwrap();
    }
    let mut command = node.wrapped(link.to_str().unwrap());
    for name in ["STATE_DIR", "ADMIN_SOCKET", "LISTEN"] {
        command.env_remove(format!("NPU_AGENT_{name}"));
    }
    command.args(words);
    command
}

fn start(node: &mut Node, line: &str) {
    node.agent = Some(node.spawn(&mut command(node, line)));
}

async fn operate(node: &Node, line: &str) -> String {
    let output = command(node, &format!("npu-agent {line}")).output().await.unwrap();
    assert!(output.status.success(), "{line}: {}", text(&output.stderr));
    text(&output.stdout)
}

/// The `nth` address that the log gives for `key`.
async fn address(node: &Node, key: &str, nth: usize) -> String {
    eventually(key, async || {
        Some(node.log().split(key).nth(nth + 1)?.split_once('\n')?.0.to_owned())
    })
    .await
}

async fn scrape(address: &str, what: &str, condition: impl Fn(&Page) -> bool) -> Page {
    eventually(what, async || {
        let (status, body) = get(address, "/metrics").await;
        (status == 200).then(|| Page::parse(&body)).filter(&condition)
    })
    .await
}

#[tokio::test]
async fn the_plugin_and_the_exporter_work_side_by_side() {
    let mut node = Node::new(SERVER);
    start(&mut node, &format!("device-plugin -logFile=/a -logFile /b -logLevel=0 {HEALTHZ}"));
    node.unhealthy(&[]).await;
    let line = format!("{EXPORTER} -containerMode=docker -updateTime=1 {HEALTHZ}");
    let _exporter = node.spawn(&mut command(&node, &line));
    let metrics = address(&node, " http=", 1).await;
    for nth in 0..2 {
        assert_eq!(get(&address(&node, " healthz=", nth).await, "/").await, (200, "ok\n".into()));
    }

    let reply = allocate(&node, &["Ascend910-5"]).await.unwrap();
    assert!(reply.devices.iter().any(|device| device.host_path == "/dev/davinci5"));
    assert_eq!(reply.mounts, []);
    assert_eq!(node.admit("job", 1).await, [0]);
    let labels = [("id", "0"), ("pod_name", "job")];
    scrape(&metrics, "the pod", |page| page.find("npu_chip_info_temperature", &labels).is_some())
        .await;
    assert_eq!(get(&metrics, "/readyz").await.0, 200);

    node.mock("raise 3 80E18402").await;
    node.unhealthy(&[3]).await;
    let sick = |page: &Page| page.chip("npu_chip_info_health_status", 3) == Some(0.0);
    assert_eq!(scrape(&metrics, "the fault", sick).await.chip("npu_agent_chip_offered", 3), None);
    let log = node.log();
    for once in ["-logFile has no effect", "-containerMode has no effect", "registered with"] {
        assert_eq!(log.matches(once).count(), 1, "{once}");
    }
}

#[tokio::test]
async fn the_exporter_stores_registers_and_resets_nothing_whatever_the_settings() {
    let node = Node::new(SERVER);
    let mut exporter = command(&node, EXPORTER);
    exporter.envs([("NPU_AGENT_HOT_RESET", "on"), ("NPU_AGENT_RESET_IDLE", "10ms")]);
    let _exporter = node.spawn(exporter.env("NODE_NAME", "node"));
    let metrics = address(&node, " http=", 0).await;
    node.mock("raise 3 80E18000").await;
    scrape(&metrics, "the fault", |page| page.chip("npu_chip_info_health_status", 3) == Some(0.0))
        .await;
    node.polls(30).await;
    assert_eq!(node.machine.state().unwrap().resets, []);
    assert!(node.history().is_empty() && !node.path("plugins/npu-agent").exists());
    assert!(!node.log().contains("API server"));
}

#[tokio::test]
async fn a_cordon_outlasts_kubelet_and_the_plugin_and_passes_to_run() {
    let mut node = Node::running(SERVER, &[]).await;
    node.stop(Signal::SIGTERM).await;
    start(&mut node, "device-plugin");
    node.unhealthy(&[]).await;
    node.kubelet.start().unwrap();
    operate(&node, "cordon 2").await;
    node.unhealthy(&[2]).await;
    node.stop(Signal::SIGKILL).await;
    start(&mut node, "device-plugin");
    node.unhealthy(&[2]).await;

    let successor = node.spawn(&mut node.command(&["run"]));
    eventually("the wait", async || node.log().contains("another agent holds").then_some(())).await;
    signal(node.pid(), Signal::SIGTERM);
    node.agent.replace(successor).unwrap().wait().await.unwrap();
    node.reasons(2, &["cordon"]).await;

    // It is inherited once.
    node.succeed("uncordon 2").await;
    node.unhealthy(&[]).await;
    node.stop(Signal::SIGTERM).await;
    node.start(&[]);
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn the_vendors_flags_and_variable_take_effect() {
    let mut node = Node::new(SERVER);
    let mut plugin = command(&node, "device-plugin --hotReset 2 -shareDevCount=1 -fdFlag=F");
    plugin.envs([("ASCEND_DOCKER_RUNTIME", "True"), ("NPU_AGENT_RESET_IDLE", "100ms")]);
    node.agent = Some(node.spawn(plugin.env("NPU_AGENT_HOT_RESET", "false")));
    node.unhealthy(&[]).await;
    node.mock("boot-time 100ms").await;
    node.mock("raise 3 80E18000").await;
    eventually("a reset", async || node.machine.state().unwrap().resets.pop()).await;
    node.unhealthy(&[]).await;
    let reply = allocate(&node, &["Ascend910-5"]).await.unwrap();
    assert_eq!(reply.envs["ASCEND_VISIBLE_DEVICES"], "5");
}

#[tokio::test]
async fn what_is_lacking_or_mistyped_is_refused_by_name_before_the_driver_is_opened() {
    let node = Node::new(SERVER);
    for (line, words) in [
        ("device-plugin -presetVirtualDevice=false", "dynamic-vnpu needs volcano"),
        ("device-plugin -shareDevCount 101", "-shareDevCount=\"101\""),
        ("device-plugin -softShareDevConfigDir=/a", "soft-share-dir needs share-count=100"),
        ("device-plugin -use310PMixedInsert -shareDevCount=2", "mixed-insert conflicts with"),
        ("device-plugin -enableSlowNode", "slow-node detection"),
        ("device-plugin -useLargeModel", "LargeModel fault levels"),
        ("device-plugin -linkdownTimeout=31", "1 to 30 seconds"),
        ("device-plugin -hotReset=1", "under a running job"),
        ("device-plugin -volcanoType", "NODE_NAME"),
        ("device-plugin -port=8082", "is no flag"),
        ("device-plugin -tls-cert-file=a", "-tls-private-key-file"),
        ("device-plugin status", "only flags"),
        ("npu-exporter -platform=Telegraf", "Telegraf"),
        ("npu-exporter -port=0", "-ip is required"),
    ] {
        let output = tokio::time::timeout(PATIENCE, command(&node, line).output()).await;
        let output = output.unwrap().unwrap();
        assert!(!output.status.success() && text(&output.stderr).contains(words), "{output:?}");
    }
    for (line, words) in [("device-plugin -version", "version: "), ("npu-exporter -h", "-port")] {
        assert!(text(&command(&node, line).output().await.unwrap().stdout).contains(words));
    }
    assert!(node.calls().is_empty());
}

#[tokio::test]
async fn an_older_state_of_the_plugin_does_not_replace_ours() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 3").await;
    node.stop(Signal::SIGTERM).await;
    std::fs::create_dir(node.path("plugins/npu-agent")).unwrap();
    let stale = std::fs::File::create(node.path("plugins/npu-agent/state.json")).unwrap();
    stale.set_modified(std::time::UNIX_EPOCH).unwrap();
    node.start(&[]);
    node.reasons(3, &["cordon"]).await;
}

#[tokio::test]
async fn the_vendors_flags_for_sharing_take_effect() {
    for (flags, resource, count) in [
        ("-shareDevCount=3 -useSingleDieMode=false", "huawei.com/Ascend310P", 12),
        ("-useAscendDocker=true -use310PMixedInsert", "huawei.com/Ascend310P-IPro", 4),
        ("-presetVirtualDevice=false -volcanoType", "huawei.com/npu-core", 32),
    ] {
        let mut node = Node::new("atlas-300i-pro");
        let mut plugin = command(&node, &format!("device-plugin {flags}"));
        node.agent = Some(node.spawn(plugin.env("NODE_NAME", "node")));
        node.offers(resource, count).await;
    }
}

#[tokio::test]
async fn a_paused_plugin_that_is_asked_for_shares_starts_without_opening_the_driver() {
    let mut node = Node::new(SERVER);
    start(&mut node, "device-plugin -shareDevCount=4");
    node.unhealthy(&[]).await;
    operate(&node, "pause").await;
    node.stop(Signal::SIGTERM).await;
    let calls = node.calls().len();

    start(&mut node, "device-plugin -shareDevCount=4");
    eventually("the second plugin", async || {
        node.log().matches("registered with").nth(1).map(drop)
    })
    .await;
    node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await;
    assert_eq!(node.calls().len(), calls);
}

#[tokio::test]
async fn the_flags_of_older_releases_mean_what_they_did() {
    let mut node = Node::new(SERVER);
    let flags = "-useAscendDocker=true -mode=ascend910 -cacheExpirePeriod=30 -useLargeModel=false";
    start(&mut node, &format!("device-plugin {flags} -shareDevCount=4 -linkdownTimeout=7"));
    node.offers("huawei.com/Ascend910", 8).await;
    let reply = allocate(&node, &["Ascend910-5"]).await.unwrap();
    assert!(reply.devices.iter().any(|device| device.host_path == "/dev/davinci5"));
    assert_eq!(reply.envs.get("ASCEND_VISIBLE_DEVICES"), None);
    let explanation = operate(&node, "explain 81078603").await;
    assert!(explanation.contains(" 7s"), "{explanation}");
    for warning in ["-useAscendDocker has no effect", "-shareDevCount has no effect"] {
        assert!(node.log().contains(warning), "{warning}");
    }
    node.stop(Signal::SIGTERM).await;

    let mut plugin = command(&node, "device-plugin -useAscendDocker=false");
    node.agent = Some(node.spawn(plugin.env("ASCEND_DOCKER_RUNTIME", "True")));
    let through_runtime = async || {
        node.log().matches("registered with").nth(1)?;
        allocate(&node, &["Ascend910-5"]).await.ok()
    };
    let reply = eventually("the second plugin", through_runtime).await;
    assert_eq!(reply.envs["ASCEND_VISIBLE_DEVICES"], "5");
}

#[tokio::test]
async fn a_file_that_renames_the_chips_is_refused_and_one_that_does_not_is_accepted() {
    let mut node = Node::new(SERVER);
    let file = node.path("deviceNameCustomization.json");
    fs::write(&file, r#"[{"ResourceType": "Ascend910", "DevicePublicType": "a.io/npu"}]"#).unwrap();
    let error = failure_of(&mut command(&node, "device-plugin")).await;
    assert!(error.contains("asks for other names"), "{error}");
    fs::write(&file, r#"[{"ResourceType": "", "note": "none"}]"#).unwrap();
    start(&mut node, "device-plugin");
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn the_plugin_evicts_nothing_whatever_the_settings_and_says_so() {
    let mut node = Node::new(SERVER);
    let mut plugin = command(&node, "device-plugin");
    // An agent that meant to act on the second would not start without a node name.
    plugin.envs([("NPU_AGENT_EVICT_PODS", "true"), ("NPU_AGENT_RESET_WHEN_BUSY", "evict")]);
    node.agent = Some(node.spawn(&mut plugin));
    node.unhealthy(&[]).await;
    assert!(node.log().contains("no pod is evicted"));
}

async fn failure_of(command: &mut Command) -> String {
    let output = tokio::time::timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    assert!(!output.status.success(), "{output:?}");
    text(&output.stderr)
}

fn plugin_in_cluster(node: &Node) -> Command {
    let mut plugin = command(node, "device-plugin");
    plugin.env("NODE_NAME", "node");
    plugin
}

#[tokio::test]
async fn a_role_that_cannot_do_a_job_ends_the_plugin_before_it_touches_anything() {
    let cases: [(&[_], _); 3] = [
        (&[("update", "configmaps"), ("create", "events")], "allow: update configmaps. Add"),
        (&[("patch", "pods"), ("update", "pods")], "allow: patch pods. Add"),
        (&[("list", "pods"), ("watch", "pods")], "allow: list pods, watch pods. Add"),
    ];
    for (denied, words) in cases {
        let node = Node::new(SERVER);
        ApiServer::flawed(&node, Flaws { denied, ..Flaws::default() }).await;
        // On a loaded machine the answers can come too late, and then the plugin starts.
        let error = eventually("a refusal", async || {
            let output = tokio::time::timeout(PATIENCE / 4, plugin_in_cluster(&node).output());
            Some(text(&output.await.ok()?.unwrap().stderr))
        })
        .await;
        assert!(error.contains(words) && !error.contains("starting"), "{error}");
    }
}

#[tokio::test]
async fn an_api_server_that_is_starting_or_absent_does_not_end_the_plugin() {
    // The first has read no role yet. The second answers reviews, from only some of the roles.
    for forbidden in [Some("/"), Some("/readyz"), None] {
        let mut node = Node::new(SERVER);
        if let Some(path) = forbidden {
            let server =
                ApiServer::flawed(&node, Flaws { denies_all: true, ..Flaws::default() }).await;
            server.objects().forbidden.push(path);
        }
        node.agent = Some(node.spawn(&mut plugin_in_cluster(&node)));
        node.unhealthy(&[]).await;
        assert!(node.log().contains("starting without a check of the role"));
    }
}

#[tokio::test]
async fn update_time_sets_the_interval_of_groups_that_a_later_file_switches_on() {
    let node = Node::new(SERVER);
    let file = node.path("metricConfiguration.json");
    fs::write(&file, r#"[{"metricsGroup": "npu", "state": "ON"}]"#).unwrap();
    let mut exporter = command(&node, &format!("{EXPORTER} -updateTime=1"));
    let _exporter = node.spawn(&mut exporter);
    let metrics = address(&node, " http=", 0).await;
    let has = |name| move |page: &Page| page.chip(name, 1).is_some();
    let page = scrape(&metrics, "the load", has("npu_chip_info_utilization")).await;
    assert_eq!(page.node("npu_chip_info_pcie_tx_p_bw"), None);

    let pcie = r#"[{"metricsGroup": "pcie", "state": "ON", "intervalSeconds": 86400}]"#;
    fs::write(&file, pcie).unwrap();
    scrape(&metrics, "the new group", has("npu_chip_info_pcie_tx_p_bw")).await;
    let reads = || node.calls().iter().filter(|call| call.contains("pcie_link_bandwidth")).count();
    let before = reads();
    eventually("further readings", async || (reads() > before + 8).then_some(())).await;
}

/// Needs IPv6 on the loopback interface.
#[tokio::test]
async fn every_address_includes_ipv6_and_one_ipv4_address_does_not() {
    for (ip, over_ipv6) in [("0.0.0.0", true), ("::", true), ("127.0.0.1", false)] {
        let node = Node::new(SERVER);
        let line =
            format!("npu-exporter -ip={ip} -port=0 --enable-healthz --healthz-address=0.0.0.0:0");
        let _exporter = node.spawn(&mut command(&node, &line));
        let metrics: SocketAddr = address(&node, " http=", 0).await.parse().unwrap();
        let health: SocketAddr = address(&node, " healthz=", 0).await.parse().unwrap();
        assert_eq!(metrics.ip().to_string(), ip);
        for host in ["127.0.0.1", "[::1]"] {
            assert_eq!(get(&format!("{host}:{}", health.port()), "/").await.0, 200);
            let address = format!("{host}:{}", metrics.port());
            if over_ipv6 || host == "127.0.0.1" {
                assert_eq!(get(&address, "/healthz").await.0, 200);
            } else {
                assert!(tokio::net::TcpStream::connect(address).await.is_err());
            }
        }
    }
}

/// The `/dev` of the vendor's pod is a copy, in which no new vNPU appears.
#[tokio::test]
async fn the_plugin_lists_a_whole_chips_vnpus_in_every_fifth_poll() {
    let mut node = Node::new(SERVER);
    start(&mut node, "device-plugin");
    node.unhealthy(&[]).await;
    // Other readings make the same call every 60 polls, so one stretch of 30 would prove nothing.
    let is_listing = async || ratio(&node, VNPUS, HEALTH).await > 0.1;
    eventually("listings in three stretches in a row", async || {
        (is_listing().await && is_listing().await && is_listing().await).then_some(())
    })
    .await;
}
