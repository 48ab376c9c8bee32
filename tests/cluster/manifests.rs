//! What the chart renders, and the manifests that are generated from it. These tests start no lab.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::chart::CHART;
use crate::lab::{REPOSITORY, node_lab, stdout};
use crate::node::BINARY;

const GENERATED: &str =
    "# Generated from helm/npu-agent by `UPDATE_DOCS=1 cargo test --test cluster generated`.\n";

fn template(flags: &str) -> Result<String, String> {
    let mut helm = node_lab();
    helm.args(["helm", "template", "npu-agent", CHART, "-n", "kube-system"]);
    stdout(helm.args(flags.split_whitespace()).output().unwrap())
}

fn rendered(flags: &str, kind: &str) -> Value {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&template(flags).unwrap()).unwrap();
    objects.into_iter().find(|object| object["kind"] == kind).unwrap_or_default()
}

fn host_paths(flags: &str) -> Vec<String> {
    let set = rendered(flags, "DaemonSet");
    let volumes = set["spec"]["template"]["spec"]["volumes"].as_array().unwrap().iter();
    volumes.filter_map(|volume| Some(volume["hostPath"]["path"].as_str()?.to_owned())).collect()
}

fn is_current(path: &str, wanted: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, wanted).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == wanted, "set UPDATE_DOCS=1 to rewrite {path}");
}

#[test]
fn generated_files_are_current() {
    let help = stdout(Command::new(BINARY).args(["run", "--help"]).output().unwrap()).unwrap();
    let flags = help.lines().filter_map(|line| line.trim().strip_prefix("--"));
    let names = flags.filter_map(|flag| flag.split(' ').next()).filter(|name| *name != "config");
    let names = json!({"enum": Vec::from_iter(names.chain(["pci", "policy"]))});
    let path = format!("{CHART}/values.schema.json");
    let schema = fs::read_to_string(&path).unwrap();
    let line = schema.lines().map(str::trim).find(|line| line.starts_with(r#""settingName":"#));
    is_current(&path, &schema.replace(line.unwrap(), &format!(r#""settingName": {names},"#)));

    for (file, flags) in [
        ("npu-agent", "--set externalSettings=true,admissionPolicy=false"),
        (
            "admission-policy",
            "--set externalSettings=true,admissionPolicy=true -s templates/admission-policy.yaml",
        ),
        ("host-health", "--set settings.host-health=true -s templates/host-health.yaml"),
        ("eviction", "--set settings.evict-pods=true -s templates/eviction.yaml"),
        (
            "eviction-policy",
            "--set settings.evict-pods=true,admissionPolicy=true -s templates/eviction-policy.yaml",
        ),
        ("device-classes", "--set settings.dra=true -s templates/device-classes.yaml"),
    ] {
        let text = template(flags).unwrap();
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
        let text: String = lines.map(|line| format!("{line}\n")).collect();
        is_current(&format!("{REPOSITORY}/deploy/{file}.yaml"), &format!("{GENERATED}{text}"));
    }
}

#[test]
fn no_manifest_has_a_namespace_that_deleting_it_would_take_along() {
    let all =
        "--set settings.host-health=true,settings.dra=true,admissionPolicy=true,jobFiles=true";
    assert_eq!(rendered(all, "Namespace"), Value::Null);
    assert_eq!(rendered(&format!("{all},cleanup=true"), "Namespace"), Value::Null);
    let shared_class = &rendered(all, "DeviceClass")["metadata"];
    assert_eq!(shared_class["name"], "npu.huawei.com");
    assert_eq!(shared_class["annotations"]["helm.sh/resource-policy"], "keep");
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
    assert_eq!(rendered(all, "ServiceMonitor")["spec"]["endpoints"][0].get("honorLabels"), None);

    let all = &format!(
        "{all},monitoring.honorLabels=true,monitoring.runbookUrl=https://wiki.example/npu"
    );
    assert_eq!(rendered(all, "ServiceMonitor")["spec"]["endpoints"][0]["honorLabels"], true);
    assert_eq!(rendered(all, "PodMonitor")["spec"]["podMetricsEndpoints"][0]["honorLabels"], true);
    let first_rule = &rendered(all, "PrometheusRule")["spec"]["groups"][0]["rules"][0];
    assert_eq!(first_rule["annotations"]["runbook_url"], "https://wiki.example/npu#npuchipfaulty");
}
