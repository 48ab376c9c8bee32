//! Both drop-ins in pods with no more rights and mounts than the vendor's have.

use serde_json::{Value, json};

use crate::image;
use crate::lab::eventually;
use crate::node::{Node, SERVER, pod};

const IMAGE: &str = "drop-in:lab";
const DRIVER: &str = "/usr/local/Ascend/driver";
const PODS: &str = "/var/lib/kubelet/pod-resources";
const EXPORTER_FLAGS: &str = "-ip=0.0.0.0 -port=8082 -containerMode=docker";
/// Each is a resource and its verbs.
type Grants = [(&'static str, &'static str)];

/// The verbs of the vendor's newest role.
const NEWEST: &Grants = &[
    ("pods", "get list watch update patch"),
    ("nodes", "get patch"),
    ("nodes/status", "get patch update"),
    ("configmaps", "get list watch create update"),
    ("events", "create"),
];
/// The verbs of its oldest.
const OLDEST: &Grants = &[
    ("pods", "get list update"),
    ("nodes", "get"),
    ("nodes/status", "get patch"),
    ("configmaps", "get create update"),
];

fn grant(node: &Node, grants: &Grants) {
    let rules = grants.iter().map(|(resource, verbs)| {
        json!({"apiGroups": [""], "resources": [resource], "verbs": Vec::from_iter(verbs.split(' '))})
    });
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole",
        "metadata": {"name": "vendor"}, "rules": Vec::from_iter(rules)});
    node.apply(&role.to_string());
}

fn daemon_set(name: &str, flags: &str, port: u16, folders: &[&str]) -> Value {
    let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
    for (index, path) in folders.iter().enumerate() {
        let name = format!("v{index}");
        volumes.push(json!({"name": name, "hostPath": {"path": path}}));
        mounts.push(json!({"name": name, "mountPath": path, "readOnly": *path == DRIVER}));
    }
    let line = format!("exec {name} {flags} --enable-healthz=true --healthz-address={port}");
    let plugin = name == "device-plugin";
    json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": "kube-system"},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": {
                "serviceAccountName": "vendor",
                "automountServiceAccountToken": plugin,
                "hostPID": plugin,
                "volumes": volumes,
                "containers": [{
                    "name": "main",
                    "image": IMAGE,
                    "imagePullPolicy": "Never",
                    "command": ["sh", "-c", line],
                    "env": [
                        {"name": "NODE_NAME", "value": "lab"},
                        {"name": "NPU_AGENT_POLL_INTERVAL", "value": "200ms"},
                    ],
                    "securityContext": {"privileged": true, "readOnlyRootFilesystem": true},
                    // The vendor's is for liveness, whose passing cannot be seen.
                    "readinessProbe": {"httpGet": {"path": "/", "port": port}, "periodSeconds": 1},
                    "volumeMounts": mounts,
                }],
            }},
        },
    })
}

/// The open watches of single ConfigMaps, as the API server counts them.
fn config_map_watches(node: &Node) -> u32 {
    let metrics = node.sh("kubectl get --raw /metrics");
    let wanted =
        ["apiserver_longrunning_requests{", r#"resource="configmaps""#, r#"scope="resource""#];
    let series = metrics.lines().filter(|line| wanted.iter().all(|part| line.contains(part)));
    series.filter_map(|line| line.rsplit(' ').next()?.parse::<u32>().ok()).sum()
}

#[test]
fn both_programs_work_in_the_vendors_pods_and_hand_over_to_the_agent() {
    let node = Node::bare();
    node.install_driver(SERVER);
    node.sh("mkdir -p rootfs/bin; ln -s npu-agent rootfs/bin/device-plugin
             ln -s npu-agent rootfs/bin/npu-exporter");
    image::load_with_extra_files(&node, IMAGE);
    grant(&node, &[&OLDEST[..3], &[("configmaps", "get create")]].concat());
    node.sh("kubectl create serviceaccount -n kube-system vendor
             kubectl create clusterrolebinding vendor --clusterrole=vendor --serviceaccount=kube-system:vendor");
    let plugins = "/var/lib/kubelet/device-plugins";
    let items = [
        daemon_set("device-plugin", "-logLevel=0", 11251, &[DRIVER, PODS, plugins]),
        daemon_set("npu-exporter", EXPORTER_FLAGS, 11256, &[DRIVER, "/run/containerd"]),
    ];
    node.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    let plugin_log =
        || node.try_sh("cat /var/log/pods/*device-plugin*/*/*.log").unwrap_or_default();
    eventually("the refusal", || {
        plugin_log().contains("not allow: update configmaps.").then_some(())
    });
    grant(&node, OLDEST);
    node.sh("kubectl delete pod -n kube-system -l app=device-plugin");
    node.allocatable(8);
    node.sh("kubectl rollout status -n kube-system ds/device-plugin --timeout=90s");
    node.sh("kubectl wait -n kube-system pod --all --for=condition=Ready --timeout=90s");
    let inside = |name: &str, line: &str| {
        node.try_sh(&format!("kubectl exec -n kube-system ds/{name} -- {line}"))
    };

    let job = Node::incarnation(&node.run(&pod("job", 1)));
    assert_eq!(node.exec("job", "echo /dev/davinci[0-9]*").unwrap(), "/dev/davinci0");
    node.exec("job", "test ! -e /usr/local/Ascend").unwrap();
    node.sh("kubectl annotate node lab npu-agent.io/cordon=5");
    inside("device-plugin", "npu-agent cordon 6").unwrap();
    node.allocatable(6);
    node.reports(&[("", "1,2,3,4,7")]);
    node.until("pod/job", "its annotation", |pod| {
        pod["metadata"]["annotations"]["huawei.com/AscendReal"] == "Ascend910-0"
    });
    node.until("node/lab", "its labels", |node| {
        node["metadata"]["labels"]["npu-agent.io/healthy"] == "6"
    });
    node.mock("raise 7 80E18402");
    node.reports(&[("", "1,2,3,4"), ("-Unhealthy", "7"), ("-Recovering", "5,6")]);
    inside("device-plugin", "npu-agent bundle >bundle.tar.gz").unwrap();
    for file in ["logs/recent.log", "state.json"] {
        let text = node.sh(&format!("tar xzOf bundle.tar.gz npu-bundle/{file}"));
        assert!(text.contains("Ascend910-6"), "{text}");
    }
    let levels = json!({"NotHandleFaultCodes": ["80E18402"]}).to_string();
    node.config_map(
        "kube-system",
        "mindx-dl-fault-config",
        json!({}),
        json!({"faultCode.json": levels}),
    );
    node.reports(&[("", "1,2,3,4,7")]);
    eventually("a word about Events", || {
        plugin_log().contains("Events are forbidden").then_some(())
    });
    eventually("the pod in the exporter's series", || {
        let page = inside("npu-exporter", "wget -qO- http://127.0.0.1:8082/metrics").ok()?;
        page.contains(r#"pod_name="job""#).then_some(())
    });
    crate::runtime::exporter_finds_containers(&node, || {
        inside("npu-exporter", "wget -qO- http://127.0.0.1:8082/metrics").ok()
    });

    // Once the role allows it, the plugin watches again, and creates Events.
    let before = config_map_watches(&node);
    grant(&node, NEWEST);
    eventually("a watch of the policy", || (config_map_watches(&node) > before).then_some(()));
    inside("device-plugin", "npu-agent cordon 4").unwrap();
    node.until("events", "an Event", |events| events.to_string().contains("NPUWithheld"));

    node.control("restart-kubelet", &[]);
    eventually("a status with no problem", || {
        let status = inside("device-plugin", "npu-agent status --json").ok()?;
        (serde_json::from_str::<Value>(&status).ok()?["problems"] == json!([])).then_some(())
    });
    // It may fail for the host's sake, as on a full disk.
    let checks = inside("device-plugin", "sh -c 'npu-agent doctor --json || true'").unwrap();
    let checks = serde_json::from_str::<Value>(&checks).unwrap()["checks"].take();
    for name in ["api-server", "rbac", "other-plugin"] {
        let check = checks.as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
        assert_eq!(check["status"], "pass", "{check}");
    }
    let log = node.sh("cat /var/log/pods/*{device-plugin,npu-exporter}*/*/*.log");
    assert!(!log.contains("API server"), "{log}");

    // A plugin that serves outlasts any refusal.
    grant(&node, &[]);
    inside("device-plugin", "npu-agent uncordon 4").unwrap();
    eventually("the refusal in status", || {
        inside("device-plugin", "npu-agent status")
            .ok()
            .filter(|status| status.contains("forbidden"))
    });
    node.allocatable(6);
    let pods = node.get("pods -n kube-system -l app=device-plugin");
    assert_eq!(pods["items"][0]["status"]["containerStatuses"][0]["restartCount"], 0);

    node.sh("kubectl delete -n kube-system ds device-plugin npu-exporter");
    node.deploy();
    node.status_when("the cordon", |status| status["chips"][6]["reasons"][0]["kind"] == "cordon");
    assert_eq!(Node::incarnation(&node.get("pod/job")), job);
}
