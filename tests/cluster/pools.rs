//! What the chart renders for node pools and for a second release. These tests start no lab.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::lab::REPOSITORY;
use crate::node::BINARY;
use crate::render::{Rendered, render, render_in};

const DEFAULT: &str = "npu-agent";
const CANARY: &str = "npu-agent-pool-canary";
const INFERENCE: &str = "npu-agent-pool-inference";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Whether `labels` has each label of `selector`, with its value or one of its values.
fn selects(selector: &Value, labels: &Value) -> bool {
    selector.as_object().unwrap().iter().all(|(key, wanted)| {
        labels[key] == *wanted || items(wanted).any(|value| labels[key] == *value)
    })
}

/// Kubernetes' rules for required node affinity.
fn runs_on(pod: &Value, labels: &Value) -> bool {
    let required =
        &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let holds = |expression: &Value| {
        let value = &labels[expression["key"].as_str().unwrap()];
        let is_listed = items(&expression["values"]).any(|listed| listed == value);
        assert!(expression["values"][0].is_string(), "{expression}");
        is_listed == (expression["operator"] == "In")
    };
    let matches = |term: &Value| {
        term["matchExpressions"][0].is_object() && items(&term["matchExpressions"]).all(holds)
    };
    required.is_null() || items(&required["nodeSelectorTerms"]).any(matches)
}

fn pools_on<'a>(rendered: &'a Rendered, labels: &Value) -> Vec<&'a str> {
    let pods = rendered.all("DaemonSet").map(|set| &set["spec"]["template"]);
    pods.filter(|pod| runs_on(pod, labels))
        .map(|pod| pod["metadata"]["labels"]["npu-agent.io/pool"].as_str().unwrap())
        .collect()
}

fn random_pool(rng: &mut Rng) -> Value {
    let mut selector = json!({});
    for _ in 0..rng.usize(1..=3) {
        let choices = [json!("1"), json!("2"), json!(""), json!(["1", "2"]), json!(["", "2"])];
        selector[rng.choice(["a", "b", "c"]).unwrap()] = rng.choice(choices).unwrap();
    }
    json!({"nodeSelector": selector, "priority": rng.choice([0, 0, 9, 10]).unwrap()})
}

/// A node for each way to set the labels a, b and c.
fn every_node() -> Vec<Value> {
    let values = [Value::Null, json!(""), json!("1"), json!("2"), json!("3")];
    let node = |index: usize| json!({"a": values[index % 5], "b": values[index / 5 % 5], "c": values[index / 25]});
    (0..125).map(node).collect()
}

#[test]
fn every_node_gets_one_agent_from_the_first_pool_that_selects_it() {
    let nodes = every_node();
    let mut accepted = 0;
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let mut pools = ["1", "p", "p-1", "q"].map(|name| (name, random_pool(&mut rng)));
        let values = json!({"pools": Value::from_iter(pools.clone())}).to_string();
        pools.sort_by_key(|(name, pool)| (-pool["priority"].as_i64().unwrap(), *name));
        let winner = |node: &Value| {
            let first = pools.iter().find(|(_, pool)| selects(&pool["nodeSelector"], node));
            first.map_or("default", |(name, _)| name)
        };
        let unused = pools.iter().find(|(name, _)| nodes.iter().all(|node| winner(node) != *name));
        if let Some((name, _)) = unused {
            let error = render(&values).expect_err(&values);
            assert!(error.contains(&format!("pools.{name} can get no node")), "{values}: {error}");
            continue;
        }
        let rendered = render(&values).unwrap();
        for node in &nodes {
            assert_eq!(pools_on(&rendered, node), [winner(node)], "{node} with {values}");
        }
        accepted += 1;
    }
    assert!((4..10).contains(&accepted), "{accepted}");
}

#[test]
fn the_releases_placement_limits_every_pool() {
    let rendered = render(
        "nodeSelector: {npu: 'yes'}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1}]
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: a, operator: In, values: ['1']}]
        - matchExpressions: [{key: b, operator: In, values: ['1']}]
        - {}
pools: {canary: {nodeSelector: {c: '1'}}}",
    )
    .unwrap();
    for node in every_node() {
        let pool = if node["c"] == "1" { "canary" } else { "default" };
        let expected = Vec::from_iter((node["a"] == "1" || node["b"] == "1").then_some(pool));
        assert_eq!(pools_on(&rendered, &node), expected, "{node}");
    }
    let pod = &rendered.pod(CANARY)["spec"];
    assert_eq!(pod["nodeSelector"], json!({"kubernetes.io/os": "linux", "npu": "yes"}));
    assert!(pod["affinity"].to_string().contains("preferredDuringScheduling"));
}

#[test]
fn a_pools_values_are_laid_over_the_releases_even_where_they_are_false_or_empty() {
    let rendered = render(
        "settings:
  volcano: true
  hot-reset: true
  share-count: 100
  soft-share-dir: /shares
  taint: npu=yes:NoSchedule
  node-labels: {team: a}
  metric-groups: {Optical: 5s, hccs: 10s}
  policy:
    levels: {'80E01801': SeparateNPU, '80E18402': RestartNPU}
    withhold: [hang]
    hang-detection: true
policyFiles: {faultCode.json: '{}', SwitchFaultCode.json: '{}', hangDetectionConfig.json: '{}'}
extraEnv: [{name: FROM_RELEASE, value: a}]
pools:
  canary: {nodeSelector: {canary: 'true'}, settings: {}, policyFiles: {}, image: {tag: next}}
  disabled: {nodeSelector: {a: b}, enabled: false}
  removed:
  inference:
    nodeSelector: {chip: 310p}
    settings:
      volcano: 'Off'
      hot-reset: false
      share-count: 4
      soft-share-dir: ''
      taint: ''
      node-labels: {}
      metric-groups: {optical: false}
      policy: {levels: {'0x80e01801': NotHandleFault}, withhold: []}
    policyFiles: {faultCode.json: '{\"SeparateNPUCodes\": []}', SwitchFaultCode.json: ''}
    extraEnv: []",
    )
    .unwrap();
    assert_eq!(rendered.all("DaemonSet").count(), 3);
    let expected = json!({
        "volcano": false,
        "hot-reset": false,
        "share-count": 4,
        "soft-share-dir": "",
        "taint": "",
        "node-labels": {},
        "metric-groups": {"optical": false, "hccs": "10s"},
        "policy": {
            "levels": {"0x80e01801": "NotHandleFault", "80E18402": "RestartNPU"},
            "withhold": [],
            "hang-detection": true,
        },
    });
    assert_eq!(rendered.settings(INFERENCE), expected);
    let files = |name| &rendered.one("ConfigMap", name)["data"];
    assert_eq!(files(INFERENCE)["faultCode.json"], r#"{"SeparateNPUCodes": []}"#);
    assert_eq!(files(INFERENCE)["SwitchFaultCode.json"], Value::Null);
    assert_eq!(files(INFERENCE)["hangDetectionConfig.json"], "{}");
    let pod = rendered.pod(INFERENCE).to_string();
    assert!(!pod.contains("FROM_RELEASE") && !pod.contains("/shares"), "{pod}");
    the_agent_accepts(&rendered, INFERENCE);

    assert_eq!(files(CANARY), files(DEFAULT));
    assert_eq!(rendered.settings(DEFAULT)["policy"]["levels"]["80E01801"], "SeparateNPU");
    let image = |name| &rendered.pod(name)["spec"]["containers"][0]["image"];
    assert_eq!(image(CANARY), "npu-agent:next");
    assert_ne!(image(DEFAULT), image(CANARY));
}

fn the_agent_accepts(rendered: &Rendered, name: &str) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("config.yaml");
    fs::write(&file, rendered.settings(name).to_string()).unwrap();
    let output = Command::new(BINARY).arg("check-config").arg(file).output().unwrap();
    assert!(output.status.success(), "{name}: {output:?}");
}

#[test]
fn the_example_gives_each_kind_of_node_its_mode() {
    let path = format!("{REPOSITORY}/deploy/examples/pools/mixed-fleet-values.yaml");
    let rendered = render(&fs::read_to_string(path).unwrap()).unwrap();
    assert_eq!(rendered.settings(INFERENCE)["share-count"], 4);
    assert_eq!(rendered.settings(DEFAULT)["share-count"], Value::Null);
    assert_eq!(rendered.settings(CANARY)["hot-reset"], true);
    for name in [DEFAULT, INFERENCE, CANARY] {
        the_agent_accepts(&rendered, name);
    }
}

const THREE_MODES: &str = "admissionPolicy: true
monitoring: {serviceMonitor: true, podMonitor: true, rules: true, dashboard: true}
tls: {secretName: pem}
pools:
  canary: {nodeSelector: {pool: canary}, settings: {dra: true, host-health: true}}
  inference: {nodeSelector: {pool: inference}, settings: {volcano: true, listen: '0.0.0.0:9000'}}
";

#[test]
fn a_pool_has_the_rights_and_mounts_of_its_own_mode_and_no_others() {
    let rendered = render(THREE_MODES).unwrap();
    for (name, settings) in [
        (DEFAULT, "{}"),
        (CANARY, "{dra: true, host-health: true}"),
        (INFERENCE, "{volcano: true, listen: '0.0.0.0:9000'}"),
    ] {
        // A release without pools that has the pool's settings and name.
        let alone = render(&format!(
            "admissionPolicy: true\ntls: {{secretName: pem}}\nsettings: {settings}\nfullnameOverride: {name}"
        ));
        for object in alone.unwrap().0 {
            let text = object.to_string().replace(&format!("{name}.kube-system"), name);
            let mut expected: Value = serde_json::from_str(&text).unwrap();
            if expected["kind"] == "DaemonSet" {
                let pod = &mut expected["spec"]["template"]["spec"];
                pod["affinity"] = rendered.pod(name)["spec"]["affinity"].clone();
                assert_eq!(*pod, rendered.pod(name)["spec"]);
            } else {
                assert!(rendered.0.contains(&expected), "{name} lacks {expected}");
            }
        }
    }
}

#[test]
fn a_daemonset_selects_its_own_pods_and_the_monitors_select_all() {
    let rendered = render(THREE_MODES).unwrap();
    let service = rendered.one("Service", DEFAULT);
    for name in [DEFAULT, CANARY, INFERENCE] {
        let labels = &rendered.pod(name)["metadata"]["labels"];
        assert_eq!(labels["npu-agent.io/agent"], "npu-agent");
        for set in rendered.all("DaemonSet") {
            let is_its_own = set["metadata"]["name"] == name;
            assert_eq!(selects(&set["spec"]["selector"]["matchLabels"], labels), is_its_own);
        }
        assert!(selects(&service["spec"]["selector"], labels));
        let monitor = rendered.one("PodMonitor", DEFAULT);
        assert!(selects(&monitor["spec"]["selector"]["matchLabels"], labels));
    }
    let monitor = rendered.one("ServiceMonitor", DEFAULT);
    assert!(selects(&monitor["spec"]["selector"]["matchLabels"], &service["metadata"]["labels"]));
    assert_eq!(rendered.all("PrometheusRule").count(), 1);
}

#[test]
fn a_change_restarts_only_the_pools_that_it_concerns() {
    let before = render(THREE_MODES).unwrap();
    let restarted = |values: String| {
        let after = render(&values).unwrap();
        let names = [DEFAULT, CANARY, INFERENCE].into_iter();
        Vec::from_iter(names.filter(|name| before.pod(name) != after.pod(name)))
    };
    let in_canary = |added| THREE_MODES.replace("dra: true", &format!("dra: true, {added}"));
    assert_eq!(restarted(in_canary("hot-reset: true")), [CANARY]);
    assert_eq!(restarted(in_canary("policy: {hang-detection: true}")), [""; 0]);
    let new_pool = "  added: {nodeSelector: {pool: added, rack: '1'}}";
    assert_eq!(restarted(format!("{THREE_MODES}{new_pool}")), [DEFAULT]);
}

#[test]
fn cleanup_and_external_settings_cover_every_pool() {
    let pools = "pools: {canary: {nodeSelector: {a: b}, settings: {dra: true}}}";
    let cleanup = render(&format!("cleanup: true\n{pools}")).unwrap();
    assert!(cleanup.pod(CANARY).to_string().contains("until npu-agent cleanup"));
    assert!(cleanup.one("ClusterRole", CANARY).to_string().contains("delete"));

    let external = render(&format!("externalSettings: true\n{pools}")).unwrap();
    assert_eq!(external.all("ConfigMap").count(), 0);
    for (name, optional) in [(DEFAULT, true), (CANARY, false)] {
        let source = json!({"name": name, "optional": optional});
        let mut volumes = items(&external.pod(name)["spec"]["volumes"]);
        assert!(volumes.any(|volume| volume["configMap"] == source), "{name}");
    }
}

#[test]
fn mistakes_in_a_pool_are_refused() {
    let pool = |rest: &str| format!("pools: {{canary: {{nodeSelector: {{a: b}}, {rest}}}}}");
    let named = |name: &str| format!("pools: {{{name}: {{nodeSelector: {{a: b}}}}}}");
    let selecting = |selector: &str| format!("pools: {{canary: {{nodeSelector: {selector}}}}}");
    let unrelated = (0..7).map(|number| {
        let selector = json!({format!("a{number}"): "1", format!("b{number}"): "1"});
        (format!("p{number}"), json!({"nodeSelector": selector}))
    });
    for (values, words) in [
        (pool("settings: {hot-rest: true}"), "hot-rest"),
        (pool("settings: {policy: {levels: {'80E01801': Separate}}}"), "SeparateNPU"),
        (pool("policyFiles: {faultcode.json: '{}'}"), "faultcode.json"),
        (pool("tolerations: []"), "tolerations"),
        (pool("settings: {volcano: }"), "pools.canary.settings.volcano has no value"),
        (pool("settings: {host-root: /x}"), "in pool canary, settings.host-root is set by"),
        (pool("settings: {state-dir: /x}"), "state-dir must be the release's"),
        (pool("settings: {node-labels: 'c=d, a=e'}"), "nodeSelector cannot use a:"),
        (pool("settings: {dra: true}") + "\nsettings: {volcano: true}", "rule each other out"),
        (pool("settings: {share-count: 4}") + "\nsettings: {volcano: true}", "volcano off"),
        (pool("settings: {share-count: '4'}") + "\nsettings: {dra: true}", "share-count above 1"),
        (pool("settings: {hot-reset: true}") + "\nexternalSettings: true", "your own ConfigMap"),
        (named("default"), "pools.default cannot be set"),
        (named("Canary"), "Canary"),
        (named("a-name-of-21-letters1"), "a-name-of-21-letters1"),
        (selecting("{}"), "nodeSelector"),
        (selecting("{a: yes}"), "string"),
        (selecting("{kubernetes.io/os: windows}"), "can match no node"),
        (selecting("{a: []}"), "nodeSelector"),
        (selecting("{npu-agent.io/healthy: '8'}"), "the agents change that label"),
        (json!({"pools": Value::from_iter(unrelated)}).to_string(), "over 64 terms"),
    ] {
        let error = render(&values).expect_err(&values);
        assert!(error.contains(words), "{values}: {error}");
    }
}

/// Kind, namespace and name.
fn identities(rendered: &Rendered) -> BTreeSet<String> {
    let identity = |object: &Value| {
        let metadata = &object["metadata"];
        format!("{} {} {}", object["kind"], metadata["namespace"], metadata["name"])
    };
    let unique: BTreeSet<_> = rendered.0.iter().map(identity).collect();
    assert_eq!(unique.len(), rendered.0.len());
    unique
}

#[test]
fn releases_with_names_of_their_own_share_no_object_and_select_none_of_each_others_pods() {
    let named = format!("{THREE_MODES}fullnameOverride: second\ndeviceClasses: false");
    let first = render(THREE_MODES).unwrap();
    let second = render(&named).unwrap();
    let third = render_in("other", &named).unwrap();
    for (one, other) in [(&first, &second), (&first, &third), (&second, &third)] {
        assert_eq!(&identities(one) & &identities(other), BTreeSet::new());
    }
    for (one, other) in [(&first, &second), (&second, &first)] {
        for selector in one.0.iter().map(|object| &object["spec"]["selector"]) {
            let selector = selector.get("matchLabels").unwrap_or(selector);
            for set in other.all("DaemonSet").filter(|_| selector.is_object()) {
                let labels = &set["spec"]["template"]["metadata"]["labels"];
                assert!(!selects(selector, labels), "{selector} selects {labels}");
            }
        }
    }
}
