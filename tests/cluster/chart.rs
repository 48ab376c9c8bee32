//! The Helm chart, and the manifests that are generated from it.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::lab::{REPOSITORY, eventually, stdout};
use crate::node::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/helm/npu-agent");
const GENERATED: &str =
    "# Generated from helm/npu-agent by `UPDATE_DOCS=1 cargo test --test cluster generated`.\n";
const CONFINED: &str = "may change only its own node";

fn template(flags: &str) -> Result<String, String> {
    let mut helm = Command::new(format!("{REPOSITORY}/tests/lab/node-lab"));
    helm.args(["helm", "template", "npu-agent", CHART, "-n", "kube-system"]);
    stdout(helm.args(flags.split_whitespace()).output().unwrap())
}

fn rendered(flags: &str, kind: &str) -> Value {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&template(flags).unwrap()).unwrap();
    objects.into_iter().find(|it| it["kind"] == kind).unwrap_or_default()
}

fn host_paths(flags: &str) -> Vec<String> {
    let set = rendered(flags, "DaemonSet");
    let volumes = set["spec"]["template"]["spec"]["volumes"].as_array().unwrap().iter();
    volumes.filter_map(|it| Some(it["hostPath"]["path"].as_str()?.to_owned())).collect()
}

fn is_current(path: &str, wanted: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, wanted).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == wanted, "set UPDATE_DOCS=1 to rewrite {path}");
}

pub fn install(node: &Node, flags: &str) {
    node.sh(&format!(
        "helm upgrade --install npu-agent '{CHART}' -n npu --create-namespace {flags}
         kubectl rollout status -n npu ds/npu-agent --timeout=90s"
    ));
}

pub fn in_agent(node: &Node, line: &str) -> String {
    node.sh(&format!("kubectl exec -n npu ds/npu-agent -- {line}"))
}

#[test]
fn generated_files_are_current() {
    let help = stdout(Command::new(BINARY).args(["run", "--help"]).output().unwrap()).unwrap();
    let flags = help.lines().filter_map(|line| line.trim().strip_prefix("--"));
    let names = flags.filter_map(|it| it.split(' ').next()).filter(|it| *it != "config");
    let names = json!({"enum": Vec::from_iter(names.chain(["pci", "policy"]))});
    let path = format!("{CHART}/values.schema.json");
    let schema = fs::read_to_string(&path).unwrap();
    let line = schema.lines().map(str::trim).find(|it| it.starts_with(r#""settingName":"#));
    is_current(&path, &schema.replace(line.unwrap(), &format!(r#""settingName": {names},"#)));

    for (file, flags) in [
        ("npu-agent", "--set externalSettings=true,admissionPolicy=false"),
        (
            "admission-policy",
            "--set externalSettings=true,admissionPolicy=true -s templates/admission-policy.yaml",
        ),
        ("host-health", "--set settings.host-health=true -s templates/host-health.yaml"),
        ("device-classes", "--set settings.dra=true -s templates/device-classes.yaml"),
    ] {
        let text = template(flags).unwrap();
        let lines = text.lines().filter(|it| !it.is_empty() && !it.starts_with("# Source:"));
        let text: String = lines.map(|line| format!("{line}\n")).collect();
        is_current(&format!("{REPOSITORY}/deploy/{file}.yaml"), &format!("{GENERATED}{text}"));
    }
}

#[test]
fn values_shape_the_objects_and_mistakes_are_refused() {
    for (flags, words) in [
        ("--set mokc=true", "mokc"),
        ("--set settings.volcnao=true", "volcnao"),
        ("--set kubeletRoot=data", "kubeletRoot"),
        ("--set settings.volcano=true,settings.mindcluster=false", "needs settings.mindcluster"),
        ("--set settings.host-root=/x", "host-root is set by the chart"),
        ("--set externalSettings=true,settings.hot-reset=true", "externalSettings"),
        ("--set settings.dra=true,settings.volcano=true", "rule each other out"),
        ("--set settings.kubelet-root=/x", "kubelet-root is set by the chart"),
        ("--set settings.soft-share-dir=shares", "soft-share-dir"),
        ("--set extraVolumeMounts[0].name=a", "mountPath"),
        ("--set tls.clientCertificates=true", "needs tls.secretName"),
    ] {
        let error = template(flags).unwrap_err();
        assert!(error.contains(words), "{flags}: {error}");
    }

    let flags = "--set kubeletRoot=/data/k,settings.inject=cdi,settings.listen=[::]:9000,tls.secretName=pem";
    let pod = &rendered(flags, "DaemonSet")["spec"]["template"]["spec"];
    let paths = host_paths(flags);
    let (state, plugins) = ("/var/lib/npu-agent", "/var/lib/kubelet/device-plugins");
    assert_eq!(paths, ["/", "/dev", state, plugins, "/data/k/pod-resources", "/var/run/cdi"]);
    assert_eq!(pod["containers"][0]["ports"][0]["containerPort"], 9000);
    assert_eq!(pod["containers"][0]["livenessProbe"]["httpGet"]["scheme"], "HTTPS");

    let added = |flags| host_paths(flags).split_off(host_paths("").len());
    let registry = "/data/k/plugins_registry";
    assert_eq!(added("--set settings.dra=true,kubeletRoot=/data/k"), [registry, "/var/run/cdi"]);
    assert_eq!(added("--set settings.dynamic-vnpu=true"), ["/etc/vnpu.cfg", "/run/vnpu_cfg_lock"]);
    assert_eq!(added("--set settings.soft-share-dir=/shares"), ["/shares"]);
    let external = "--set externalSettings=true,settings.dynamic-vnpu=true";
    assert!(added(external).contains(&"/etc/vnpu.cfg".to_owned()));
    assert_eq!(rendered(external, "ConfigMap"), Value::Null);
    assert!(!template("--set admissionPolicy=true").unwrap().contains("resource.k8s.io"));

    let extras = "--set extraEnv[0].name=A,extraEnv[0].value=b,extraVolumes[0].name=opt \
        --set extraVolumes[0].hostPath.path=/opt,extraVolumeMounts[0].name=opt,extraVolumeMounts[0].mountPath=/o";
    assert_eq!(added(extras), ["/opt"]);
    let container = &rendered(extras, "DaemonSet")["spec"]["template"]["spec"]["containers"][0];
    let last = |list: &str| container[list].as_array().unwrap().last().unwrap();
    assert_eq!(last("env"), &json!({"name": "A", "value": "b"}));
    assert_eq!(last("volumeMounts"), &json!({"name": "opt", "mountPath": "/o"}));

    let alone = template("--set settings.mindcluster=false,admissionPolicy=false").unwrap();
    assert!(!alone.contains("configmaps"), "{alone}");

    let file = |name: &str| fs::read_to_string(format!("{CHART}/files/{name}")).unwrap();
    let all = "--set monitoring.serviceMonitor=true,monitoring.podMonitor=true,monitoring.rules=true,monitoring.dashboard=true";
    let rules: Value = serde_saphyr::from_str(&file("alerts.yaml")).unwrap();
    assert_eq!(rendered(all, "PrometheusRule")["spec"], rules);
    assert_eq!(rendered(all, "ConfigMap")["data"]["npu-agent.json"], file("dashboard.json"));
    assert_eq!(rendered(all, "ServiceMonitor")["spec"]["endpoints"][0]["port"], "http");
    assert_eq!(rendered(all, "PodMonitor")["spec"]["podMetricsEndpoints"][0]["port"], "http");
}

#[test]
fn n1_the_chart_serves_a_tainted_node_and_a_job_outlives_upgrade_and_uninstall() {
    let node = Node::bare();
    node.install_driver(SERVER);
    node.sh("kubectl taint node lab admin=1:NoSchedule admin=1:NoExecute
             kubectl label node lab accelerator=huawei-Ascend910 team=a");
    let before = node.get("node/lab");
    install(&node, "--wait --set settings.taint=npu=yes:NoSchedule,settings.node-labels=pool=npu");
    node.allocatable(8);
    let agent = || node.get("pods -n npu")["items"][0].clone();
    let first = agent();
    assert_eq!(first["spec"]["priorityClassName"], "system-node-critical");
    let mut job = pod("job", 2);
    job["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let job = Node::incarnation(&node.run(&job));

    the_agent_writes_its_own_objects_and_no_others(&node);
    let checks = in_agent(&node, "npu-agent doctor || true");
    assert!(checks.contains("kinds of request are allowed"), "{checks}");

    node.mock("hang 5");
    node.allocatable(7);
    install(&node, "--wait --reuse-values --set settings.log-format=json");
    assert_ne!(agent()["metadata"]["uid"], first["metadata"]["uid"]);
    node.mock("mend");
    node.allocatable(8);

    node.sh("helm get values npu-agent -n npu -o yaml >values.yaml
             helm uninstall npu-agent -n npu --wait");
    node.until("pods -n npu", "none", |it| it["items"] == json!([]));
    let cleanup = "-n npu -f values.yaml --set cleanup=true";
    node.sh(&format!("helm install npu-agent '{CHART}' {cleanup}"));
    eventually("a refusal", || {
        let log = node.try_sh("kubectl logs -n npu ds/npu-agent").ok()?;
        log.contains("pods still use NPUs here: default/job").then_some(())
    });
    assert_eq!(Node::incarnation(&node.get("pod/job")), job);
    assert_eq!(node.exec("job", "list_chips").unwrap(), "Ascend910-0 910B3\nAscend910-1 910B3");
    assert_eq!(node.get("node/lab")["metadata"]["labels"]["pool"], "npu");

    node.sh("kubectl delete pod job; kubectl rollout status -n npu ds/npu-agent --timeout=90s");
    let after = node.get("node/lab");
    for part in ["/metadata/labels", "/metadata/annotations", "/spec/taints"] {
        assert_eq!(after.pointer(part), before.pointer(part), "{part}");
    }
    assert!(!after["status"]["conditions"].to_string().contains("NPUHealthy"));
    assert!(node.sh("kubectl logs -n npu ds/npu-agent").contains("Removed resource huawei.com/"));
    assert_eq!(node.get(DEVICE_INFO), Value::Null);
    assert_eq!(node.sh("ls -A /var/lib/npu-agent"), "");
}

fn the_agent_writes_its_own_objects_and_no_others(node: &Node) {
    let mut elsewhere = pod("elsewhere", 1);
    elsewhere["spec"]["nodeName"] = json!("other");
    node.apply(
        &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}).to_string(),
    );
    node.apply(&elsewhere.to_string());
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "npu-agent.0"},
        "involvedObject": {"kind": "Node", "name": "other"},
        "source": {"component": "npu-agent", "host": "lab"},
    });
    fs::write(node.scratch("event.json"), event.to_string()).unwrap();
    let token = in_agent(node, "cat /var/run/secrets/kubernetes.io/serviceaccount/token");
    node.sh(&format!(
        "cp $KUBECONFIG agent.conf; export KUBECONFIG=agent.conf
         kubectl config set-credentials agent --token={token}
         kubectl config set-context lab --user=agent
         echo '{{\"metadata\": {{\"annotations\": {{\"a\": \"b\"}}}}}}' >patch.json"
    ));
    // Kubectl would get each object first, which the role does not allow.
    let patch = |path: &str| {
        format!(
            "curl -sS --fail-with-body --noproxy '*' --cacert /run/lab/ca.crt -X PATCH -d @patch.json \
             -H 'Authorization: Bearer {token}' -H 'Content-Type: application/merge-patch+json' \
             https://127.0.0.1/api/v1/{path} >&2"
        )
    };
    let kubectl = |line: &str| format!("kubectl --kubeconfig=agent.conf {line}");
    for write in [
        patch("nodes/other"),
        patch("nodes/other/status"),
        patch("namespaces/default/pods/elsewhere"),
        kubectl("create configmap -n kube-system mindx-dl-deviceinfo-other"),
        kubectl("create configmap -n kube-system coredns"),
        kubectl("create -f event.json"),
    ] {
        let error = node.try_sh(&write).unwrap_err();
        assert!(error.contains(CONFINED), "{error}");
    }
    node.sh("kubectl delete pod elsewhere --force; kubectl delete node other");

    node.mock("raise 1 80E18402");
    node.reports(&[("-Unhealthy", "1")]);
    node.until("pod/job", "its chips", |it| {
        it["metadata"]["annotations"]["huawei.com/AscendReal"] == chips("0,1")
    });
    node.until("node/lab", "its label and condition", |it| {
        it["metadata"]["labels"]["npu-agent.io/healthy"] == "7"
            && it["status"]["conditions"].to_string().contains("ChipsUnfit")
    });
    node.until("events --field-selector reason=NPUFaulty", "two", |it| it["items"][1].is_object());
    let status = embedded(&json!(in_agent(node, "npu-agent status --json")));
    assert_eq!(status["problems"], json!([]));
    node.mock("mend");
    node.allocatable(8);
}

#[test]
fn the_mock_runs_the_examples_on_a_node_without_a_driver() {
    let node = Node::bare();
    node.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=npu \
               -keyout tls.key -out tls.crt
             kubectl create namespace npu
             kubectl create secret tls pem -n npu --cert=tls.crt --key=tls.key
             ctr images tag localhost/busybox:lab docker.io/library/busybox:1.37
             echo '{\"SeparateNPUCodes\": [\"80E00209\"]}' >levels.json");
    install(
        &node,
        r"--set mock=true,tls.secretName=pem --set-file 'policyFiles.faultCode\.json=levels.json'",
    );
    node.allocatable(8);
    node.sh(&format!("kubectl apply --validate=strict -f '{REPOSITORY}/deploy/examples'"));
    node.running("npu-pod");
    assert_eq!(node.exec("npu-pod", "ls /dev/davinci[0-9]*").unwrap().lines().count(), 1);
    node.until("job/npu-job", "its end", |it| it["status"]["succeeded"] == 1);
    assert_eq!(node.sh("kubectl logs job/npu-job").lines().count(), 4);
    node.until("deployment/npu-service", "ready", |it| it["status"]["readyReplicas"] == 2);

    assert!(in_agent(&node, "npu-agent explain 80E00209").contains("SeparateNPU"));
    in_agent(&node, "npu-agent mock raise 7 80E00209");
    node.allocatable(7);

    node.sh(&format!("kubectl delete -f '{REPOSITORY}/deploy/examples'"));
    install(&node, "--reuse-values --set cleanup=true");
    let labels = node.get("node/lab")["metadata"]["labels"].to_string();
    assert!(labels.contains("hostname") && !labels.contains("npu"), "{labels}");
}
