//! `check-config`, and through it what the agent says about each kind of mistake in a file.

use std::fs;

use crate::node::*;

const SETTINGS: &str = "settings.yaml";
const LEVELS: &str = "faultCode.json";
const RULES: &str = "faultCustomization.json";
const CONF: &str = "manually_separate_policy.conf";
const HANG: &str = "hangDetectionConfig.json";
const SWITCH: &str = "SwitchFaultCode.json";
const HOST: &str = "NodeDConfiguration.json";
const NICS: &str = "npu-nic-mapping.json";
const METRICS: &str = "metricConfiguration.json";

fn node() -> Node {
    Node::bare(machine_file(SERVER))
}

/// The exit code and the output.
async fn check(node: &Node, file: &str, contents: &str) -> (i32, String) {
    fs::write(node.path(file), contents).unwrap();
    let output = node.output(&format!("check-config {file}")).await;
    (output.status.code().unwrap(), text(&output.stdout))
}

async fn assert_refused(cases: &[(&str, &str, &str)]) {
    let node = node();
    for (file, contents, words) in cases {
        let (code, output) = check(&node, file, contents).await;
        assert!(output.starts_with(&format!("{file}: refused: ")), "{contents}\n{output}");
        assert!(code == 1 && output.contains(words) && output.len() < 500, "{contents}\n{output}");
    }
}

#[tokio::test]
#[rustfmt::skip]
async fn a_misspelt_key_or_value_is_refused_with_the_right_spelling() {
    assert_refused(&[
        (RULES, "{\"FaultDuration\": [],\n\"FaultFrequence\": []}", "line 2: FaultFrequence: unknown key; did you mean FaultFrequency?"),
        (RULES, "{\"FaultFrequency\": [\n{\n\"Time\": 2}]}", "line 3: FaultFrequency[0].Time: unknown key; did you mean Times?"),
        (RULES, r#"{"FaultFrequency": {"ReleaseTime": 60}}"#, "did you mean ReleaseTimeWindow?"),
        (RULES, r#"{"FaultDuration": {"EventId": "80E01801", "FaultHandling": "Separate"}}"#, "did you mean SeparateNPU?"),
        (LEVELS, r#"{"preseperatenpucodes": []}"#, "did you mean PreSeparateNPUCodes?"),
        (LEVELS, r#"{"separate_npu_codes": []}"#, "did you mean SeparateNPUCodes?"),
        (CONF, "enabled: true\nseparate:\n  fault-treshold: 5", "line 3: separate.fault-treshold: unknown key; did you mean fault_threshold?"),
        (CONF, "enabled: ture", "did you mean true?"),
        (HANG, r#"{"HangDetection": {"Enable": true}}"#, "did you mean Enabled?"),
        (SWITCH, r#"{"ResetFaultCode": []}"#, "did you mean ResetFaultCodes?"),
        (HOST, r#"{"FaultTypeCodes": {}}"#, "did you mean FaultTypeCode?"),
        (NICS, r#"{"npuNics": [{"npuId": 0, "nicName": []}]}"#, "did you mean nicNames?"),
        (METRICS, "[\n{\"metricsGroup\": \"opticl\", \"state\": \"ON\"}]", "did you mean optical?"),
        (SETTINGS, "polcy: {}", "line 1: polcy: unknown key; did you mean policy?"),
        (SETTINGS, "hotReset: true", "did you mean hot-reset?"),
        (SETTINGS, "policy:\n  levels:\n    80E01801: PreSeperateNPU", "did you mean PreSeparateNPU?"),
        (SETTINGS, "policy:\n  withhold:\n  - hang\n  - adress", "line 4: policy.withhold[1]: \"adress\" is not one of"),
        (SETTINGS, "metric-groups:\n  hbm: off\n  hcs: off", "line 3: metric-groups.hcs: \"hcs\" is not one of"),
    ])
    .await;
}

#[tokio::test]
#[rustfmt::skip]
async fn a_broken_file_is_described_in_the_users_terms() {
    let mut aliases = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        aliases += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(8));
    }
    assert_refused(&[
        (SETTINGS, "dra: no\n---\nvolcano: no", "line 2: a second document begins here"),
        (SETTINGS, "dra: no\n\ndra: no", "line 3: dra: duplicate of the key on line 1"),
        (SETTINGS, "policy: {}\npolicy: {}", "line 2: policy: duplicate of the key on line 1"),
        (SETTINGS, "policy:\n\thang-detection: on", "line 2: YAML allows no tab here"),
        (SETTINGS, "dra: no\n volcano: no", "line 2: a key cannot begin here"),
        (SETTINGS, "dra: no\ntaint: 'a:NoSchedule\n", "a closing quote is missing"),
        (SETTINGS, "listen: [::]:8082", "put quotes around a value that begins with a bracket"),
        (SETTINGS, "dra:\u{a0}no\nvolcano: no", "line 1: a no-break space follows the colon"),
        (SETTINGS, "dra: no\nvolcano\u{ff1a}no\ninject: cdi", "line 2: a full-width colon"),
        (SETTINGS, "dra: [true]", "line 1: dra: expected a single value, and found a list"),
        (SETTINGS, "policy: strict", "line 1: policy: expected keys with values, and found \"strict\""),
        (SETTINGS, "- dra", "line 1: expected keys with values, and found a list"),
        (SETTINGS, "dra: *on", "line 1: this alias names no anchor"),
        (SETTINGS, "pci: &a [*a]", "line 1: this alias is inside the value it names"),
        (SETTINGS, &aliases, "anchors and aliases make the file over 4 MiB"),
        (SETTINGS, &"- ".repeat(1000), "nested too deeply"),
        (SETTINGS, "node-labels: {a: 'b,c=d'}", "node-labels.a: give each pair a key of its own"),
        (SETTINGS, "metric-groups: {hccs: 1}", "hccs=10s"),
        (SETTINGS, "dra: true\nvolcano: true", "dra conflicts with volcano"),
        (SETTINGS, "tls-key-file: key.pem", "tls-key-file needs tls-cert-file"),
        (LEVELS, "{\r\n\"SeparateNPUCodes\": [\"80E01801\",\r\n]}", "line 3: JSON allows no comma"),
        (LEVELS, "{\n\"SeparateNPUCodes\": [\n81078603\n]}", "line 3: SeparateNPUCodes[0]: expected text in quotes"),
        (LEVELS, "{\n\"SeparateNPUCodes\": [80E01801]}", "line 2: this is not a valid number; a code needs double quotes"),
        (LEVELS, "{\n// ours\n}", "line 2: expected a key in double quotes; JSON has no comments"),
        (LEVELS, "{\"a\": 1\n\"b\": 2}", "line 2: a comma or a closing } is missing"),
        (LEVELS, "{\"SeparateNPUCodes\": [\n", "line 1: the file ends before a closing bracket"),
        (LEVELS, "{}\n{}", "line 2: there is more text after the end"),
        (LEVELS, "", "the document is empty"),
        (CONF, "enabled: true\n---\nenabled: false", "line 2: a second document"),
    ])
    .await;
}

#[tokio::test]
#[rustfmt::skip]
async fn a_doubtful_file_is_accepted_with_a_warning() {
    let node = node();
    let rule = r#"{"EventId": "80E01801", "FaultHandling": "SeparateNPU"}"#;
    for (file, contents, words) in [
        (LEVELS, r#"{"SeparateNPUCodes": "80E01801", "RestartNPUNetworkCodes": []}"#, "RestartNPUNetworkCodes: unknown key, which is ignored"),
        (LEVELS, "{\"SeparateNPUCodes\": [],\n\"separatenpucodes\": \"80E01801\"}", "line 2: separatenpucodes: duplicate of the key on line 1"),
        (LEVELS, r#"{"SeparateNPUCodes": ["80E01801", "0x80e01801"]}"#, "[1]: 80E01801 is listed twice"),
        (LEVELS, r#"{"SeparateNPUCodes": "A2301001", "NotHandleFaultCodes": "A2301001"}"#, "is taken as SeparateNPU"),
        (LEVELS, r#"{"SeparateNPUCodes": "80E0180"}"#, "\"80E0180\" has 7 digits"),
        (LEVELS, r#"{"SeparateNPUCodes": "80E018011"}"#, "has 9 digits"),
        (LEVELS, r#"{"SeparateNPUNetworkCodes": ["81078603", "80E01801"]}"#, "80E01801 is no network code"),
        (LEVELS, r#"{"SeparateNPUCodes": "80E01801", "PreSeparateNPUNetworkCodes": ["Disconnected"]}"#, "[0]: \"Disconnected\" is no code, and is skipped"),
        (LEVELS, r#"{"SeparateNPUCodes": "80E01801", "SeparateNPUNetworkCodes": ["LinkDown"]}"#, "LinkDown is no network code"),
        (LEVELS, r#"{"SeparateNPUCodes": ["80E01801", " "]}"#, "[1]: this is empty, and is skipped"),
        (RULES, r#"{"FaultFrequency": [{"EventId": [], "Times": 0}]}"#, "FaultFrequency[0].EventId: the rule has no codes, and is skipped"),
        (RULES, r#"{"FaultDuration": [{"FaultTimeout": 9999}]}"#, "the rule has no codes"),
        (RULES, r#"{"FaultFrequency": {"EventId": "80E01801", "TimeWindow": 60, "Times": 2, "FaultHandling": "SeparateNPU"}}"#, "ends after TimeWindow"),
        (METRICS, "[{\"metricsGroup\": \"npu\", \"state\": \"ON\",\n\"interval\": 5}]", "line 2: [0].interval: unknown key, which is ignored; did you mean intervalSeconds?"),
        (METRICS, r#"[{"metricsGroup": "npu", "state": "ON"}, {"metricsGroup": "text", "state": "ON"}]"#, "the entry is skipped"),
        (METRICS, r#"[{"metricsGroup": "npu", "state": "enabled"}]"#, "the entry counts as OFF"),
        (RULES, "{}", "those rules are all off"),
        (RULES, &format!(r#"{{"FaultDuration": [{rule}, {rule}]}}"#), "its first rule applies"),
        (CONF, "enabled: true\nenabled: true", "line 2: enabled: duplicate"),
        (CONF, "separate: {fault_threshold: 2}", "the rule is off"),
        (SWITCH, r#"{"ResetFaultCodes": ["[0x1,2,na,na]", "[0x01,2,NA,na]"]}"#, "listed twice"),
        (HOST, r#"{"FaultTypeCode": {"SeparateFaultCodes": ["2C00031"]}}"#, "has 7 digits"),
        (NICS, r#"{"npuNics": [{"npuId": 0, "nicNames": "a"}, {"npuId": 0, "nicNames": "b"}]}"#, "0 is listed twice"),
        (SETTINGS, "policy:\n  levels:\n    80E0180: SeparateNPU", "line 3: policy.levels.80E0180: \"80E0180\" has 7 digits"),
        (SETTINGS, "policy: {levels: {80E01801: SeparateNPU, 80e01801: RestartNPU}}", "is taken as RestartNPU"),
    ] {
        let (code, output) = check(&node, file, contents).await;
        let lines: Vec<_> = output.lines().collect();
        assert!(lines[0].starts_with(&format!("{file}: warning: line ")), "{contents}\n{output}");
        assert!(code == 0 && lines.len() == 2 && lines[0].contains(words), "{contents}\n{output}");
    }
}

#[tokio::test]
#[rustfmt::skip]
async fn the_oddities_of_the_vendors_files_and_other_spellings_get_no_warning() {
    let node = node();
    for (file, contents) in [
        (LEVELS, r#"{"RestartBusinessCodes": ["B4060011", "B4060011", "A2301001"], "SeparateNPUCodes": ["A2301001", "020001002", "110001024", "200001002"]}"#),
        (LEVELS, r#"{"RecoverRestartBusinessCodes": [2162169857], "LargeModelSeparateNPUCodes": ["80E01801"]}"#),
        (RULES, r#"{"GraceTolerance": {"WaitDeviceResetTime": 150}, "FaultFrequency": []}"#),
        (SWITCH, r#"{"ResetFaultCodes": ["[0x00f103b0,155907,na,na]"], "SeparateFaultCodes": ["[0x00f103b0,155907,na,na]"]}"#),
        (METRICS, r#"[{"metricsGroup": "network", "state": "OFF"}, {"metricsGroup": "network-npu", "state": "ON"}]"#),
        ("new-switchfaultcode.json", r#"{"ResetFaultCodes": []}"#),
        (SETTINGS, ""),
        (SETTINGS, "---\n# Ours.\ndra: &off no # For now.\nvolcano: *off\n<<: {dra: maybe, inject: CDI}\n---\n"),
        (SETTINGS, "volcano: true\nnode-labels: [a=b, c]\nmetric-groups: {optical: false, hccs: 10s}\npolicy: {withhold: hang}"),
    ] {
        assert_eq!(check(&node, file, contents).await, (0, format!("{file}: ok\n")), "{contents}");
    }
}

#[tokio::test]
async fn a_broken_machine_file_gets_no_advice_for_programmers() {
    let node = node();
    for (addition, words) in [("family: a3", "duplicate"), ("---\nfamily: a3", "single YAML")] {
        fs::write(node.path("machine.yaml"), format!("{}{addition}", machine_file(SERVER)))
            .unwrap();
        let error = node.fail("mock --dir new create machine.yaml").await;
        assert!(error.contains(words), "{error}");
        assert!(!error.contains("from_str") && !error.contains("DuplicateKeyPolicy"), "{error}");
    }
}

#[tokio::test]
async fn without_a_file_it_checks_the_settings_and_the_policy_directory() {
    let node = node();
    assert!(node.succeed("check-config").await.contains("no policy files"));
    assert!(node.fail("check-config faultCode.json").await.contains("1 of the files"));

    fs::write(node.path(SETTINGS), "dra: maybe").unwrap();
    fs::write(node.path(CONF), "enabled: true").unwrap();
    fs::write(node.path(METRICS), "[").unwrap();
    let output = node.output("check-config --config settings.yaml").await;
    let verdicts = [(SETTINGS, "refused"), (CONF, "ok"), (METRICS, "refused")];
    for (file, verdict) in verdicts {
        assert!(text(&output.stdout).contains(&format!("{file}: {verdict}")), "{output:?}");
    }
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(text(&output.stderr), "npu-agent: 2 of the files would be refused\n");
    assert!(node.calls().is_empty());
}
