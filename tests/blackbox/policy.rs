use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::*;

const CONF: &str = "manually_separate_policy.conf";

async fn explains(node: &Node, code: &str, words: &str) {
    eventually(words, async || {
        node.succeed(&format!("explain {code}")).await.contains(words).then_some(())
    })
    .await;
}

async fn refused(node: &Node, words: &str) {
    node.status_when(words, |status| {
        status["problems"][0].as_str().is_some_and(|problem| problem.contains(words))
    })
    .await;
}

#[tokio::test]
async fn h3_a_flapping_chip_is_separated_at_kubelet_until_the_rule_is_turned_off() {
    let node = Node::running(SERVER, &[]).await;
    for _ in 0..3 {
        node.blip(1, "80E00209").await;
        node.blip(2, "80E18000").await;
    }
    let status = node.reasons(2, &["separation"]).await;
    node.unhealthy(&[2]).await;
    let reason = &status["chips"][2]["reasons"][0];
    assert_eq!(reason["meaning"], "HBM controller: internal failure, 3 times within 24h");
    assert!((172_700..=172_800).contains(&reason["ends_in_seconds"].as_u64().unwrap()));

    fs::write(node.path(CONF), "enabled: false\n").unwrap();
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn h3_a_level_changes_without_a_restart_and_our_settings_win() {
    let mut node = Node::new(SERVER);
    fs::write(node.path("settings.yaml"), "").unwrap();
    node.start(&["--config=settings.yaml"]);
    node.mock("raise 1 80E01801").await;
    node.unhealthy(&[1]).await;

    // As Windows saves it, with other letter case, a prefix, and a code in two lists.
    let table = "\u{feff}{\r\n\"nothandlefaultcodes\": [\"0x80e01801\"],\r\n\"PreSeparateNPUCodes\": [\"ABC\"], \
                 \"RestartNPUCodes\": [\"00000abc\"], \"Comment\": 1}";
    fs::write(node.path("faultCode.json"), table).unwrap();
    node.unhealthy(&[]).await;
    explains(&node, "abc", "Level RestartNPU").await;
    explains(&node, "80E18402", "not in the table").await;

    fs::write(node.path("settings.yaml"), "policy:\n  levels:\n    80E01801: preseparatenpu\n")
        .unwrap();
    node.unhealthy(&[1]).await;
    assert_eq!(node.status().await["chips"][1]["must_leave"], false);
    fs::write(
        node.path("settings.yaml"),
        "policy:\n  repeat-offenders:\n    fault-threshold: 51\n",
    )
    .unwrap();
    refused(
        &node,
        "line 3: policy.repeat-offenders.fault-threshold: \"51\" is not a threshold from 1 to 50",
    )
    .await;
    explains(&node, "80E01801", "Level PreSeparateNPU").await;
}

#[tokio::test]
async fn the_vendors_rules_load_whatever_their_padding_and_spelling() {
    let node = Node::running(SERVER, &VOLCANO).await;
    assert!(
        !node.succeed("explain 80E18000").await.contains("repeat offender"),
        "off under Volcano"
    );
    let rules = json!({
        "GraceTolerance": {"WaitDeviceResetTime": 9999},
        "FaultFrequency": [
            {"EventId": ["080e00209"], "TimeWindow": 60, "Times": 2, "FaultHandling": "SeparateNPU", "ReleaseTimeWindow": 7200},
            {"EventId": ["80E00209"], "TimeWindow": 60, "Times": 9, "FaultHandling": "ManuallySeparateNPU"},
        ],
        "FaultDuration": [{"EventId": ["80E20207"], "FaultHandling": "PreSeparateNPU"}],
    });
    fs::write(node.path("faultCustomization.json"), rules.to_string()).unwrap();
    explains(&node, "80E00209", "2 times within 1m, it is SeparateNPU").await;
    node.blip(3, "80E00209").await;
    node.blip(3, "80E00209").await;
    node.mock("raise 5 80E20207").await;
    node.unhealthy(&[3, 5]).await;

    for (threshold, yes) in [(4, "yes"), (5, "On"), (6, "TRUE"), (7, "y"), (8, "'true'")] {
        let document = format!(
            "Enabled: {yes}\r\nseparate:\r\n  fault_threshold: {threshold}\r\nrelease:\r\n  fault_free_hours: -1\r\n"
        );
        fs::write(node.path(CONF), document).unwrap();
        explains(&node, "80E18000", &format!("{threshold} times within 24h separate the chip as a repeat offender; only an operator")).await;
    }
    fs::write(node.path(CONF), "separate:\n  fault_threshold: 2\n").unwrap();
    let off = async || {
        (!node.succeed("explain 80E18000").await.contains("repeat offender")).then_some(())
    };
    eventually("no `enabled` to mean off", off).await;
}

#[tokio::test]
async fn a_bad_document_is_refused_whole_and_the_last_good_one_stays_even_over_a_restart() {
    let mut node = Node::new(SERVER);
    fs::write(node.path(CONF), "enabled: true\nseparate:\n  fault_threshold: 1\n").unwrap();
    node.start(&VOLCANO);
    node.unhealthy(&[]).await;
    node.blip(4, "80E18000").await;

    let frequency = |rule: Value| json!({"FaultFrequency": [rule]}).to_string();
    let rule = |window: i64, level| json!({"EventId": ["1"], "TimeWindow": window, "Times": 1, "FaultHandling": level});
    for (file, document, words) in [
        (
            "faultCode.json",
            r#"{"SeparateNPUCodes": ["80E0180G"]}"#.into(),
            "SeparateNPUCodes[0]: \"80E0180G\" is not a fault code",
        ),
        ("faultCode.json", "{}".into(), "every fault would be unknown"),
        ("faultCode.json", "[".repeat(1000), "nested too deeply"),
        (
            "faultCustomization.json",
            frequency(rule(59, "ManuallySeparateNPU")),
            "FaultFrequency[0].TimeWindow: expected a whole number from 60 to 864000, and found \"59\"",
        ),
        (
            "faultCustomization.json",
            frequency(
                json!({"EventId": "80E01801", "TimeWindow": 60, "Times": 1, "FaultHandling": "SeparateNPU", "ReleaseTimeWindow": 0}),
            ),
            "only ManuallySeparateNPU may have 0",
        ),
        (CONF, "enable: true\n".into(), "enable: unknown key; did you mean enabled?"),
        (CONF, "active: true\n".into(), "\"active\" is unknown"),
        (CONF, String::new(), "the document is empty"),
        (
            CONF,
            "enabled: false\nseparate:\n  fault_window_hours: 721\n".into(),
            "separate.fault_window_hours: \"721\" is not a window in hours from 1 to 720",
        ),
    ] {
        fs::write(node.path(file), document).unwrap();
        refused(&node, words).await;
    }
    assert_eq!(node.metrics().await.node("npu_agent_policy_valid"), Some(0.0));
    node.stop(Signal::SIGKILL).await;
    node.start(&VOLCANO);
    node.reasons(4, &["separation"]).await;
    explains(&node, "80E01801", "Level RestartBusiness").await;
}

#[tokio::test]
async fn a_misspelt_key_leaves_the_rules_in_force_and_other_mistakes_are_warnings() {
    let node = Node::running(SERVER, &[]).await;
    let rule = json!({"EventId": "80E00209", "TimeWindow": 600, "Times": 1, "FaultHandling": "SeparateNPU", "ReleaseTimeWindow": 600});
    let file = node.path("faultCustomization.json");
    let mut rules = json!({"FaultFrequency": rule, "FaultDuration": []});
    for number in 0..300 {
        rules[format!("Note{number}")] = json!("from a later release");
    }
    fs::write(&file, rules.to_string()).unwrap();
    node.problem("is accepted, with warnings: line 1: Note0: unknown key").await;
    node.problem("; and 295 more").await;
    assert_eq!(node.metrics().await.node("npu_agent_policy_valid"), Some(1.0));
    explains(&node, "80E00209", "it is SeparateNPU").await;
    node.blip(2, "80E00209").await;
    node.unhealthy(&[2]).await;

    fs::write(&file, json!({"FaultFrequence": rule, "FaultDuration": []}).to_string()).unwrap();
    refused(&node, "FaultFrequence: unknown key; did you mean FaultFrequency?").await;
    assert_eq!(node.metrics().await.node("npu_agent_policy_valid"), Some(0.0));
    assert_eq!(node.status().await["chips"][2]["offered"], false);

    fs::write(&file, json!({"FaultFrequency": rule}).to_string()).unwrap();
    node.status_when("no problem", |status| status["problems"] == json!([])).await;
}

#[tokio::test]
async fn a_file_with_a_misspelt_key_that_an_earlier_release_accepted_stays_in_force() {
    let mut node = Node::new(SERVER);
    let file = node.path("faultCode.json");
    fs::write(&file, r#"{"NotHandleFaultCodes": ["80E18402"], "RestartNPUCodes": []}"#).unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;
    node.stop(Signal::SIGTERM).await;
    let stored = fs::read_dir(node.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let mut copies = 0;
    for path in stored.filter(|path| path.is_file()).chain([file]) {
        let text = fs::read_to_string(&path).unwrap();
        copies += text.matches("RestartNPUCodes").count();
        fs::write(path, text.replace("RestartNPUCodes", "RestartNPUCode")).unwrap();
    }
    assert!(copies > 1, "the state has no copy of the file");

    node.start(&[]);
    node.problem("is refused, and the last good policy stays").await;
    explains(&node, "80E18402", "Level NotHandleFault").await;
}

#[tokio::test]
async fn the_policy_files_of_older_releases_apply() {
    let mut node = Node::new(SERVER);
    let levels = json!({
        "NotHandleFaultCodes": ["80E00209", 0x80E0_1801_u32],
        "RecoverRestartBusinessCodes": ["80E18402"],
        "NotHandleFaultNetworkCodes": ["Disconnected"],
    });
    let rules = json!({"FaultFrequency": [
        {"EventId": [], "TimeWindow": 600, "Times": 9, "FaultHandling": "NotHandleFault"},
        {"EventId": ["80E00209"], "TimeWindow": 900, "Times": 1, "FaultHandling": "SeparateNPU"},
    ]});
    fs::write(node.path("faultCode.json"), levels.to_string()).unwrap();
    fs::write(node.path("faultCustomization.json"), rules.to_string()).unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;
    node.problem("is no code, and is skipped").await;
    node.problem("the rule has no codes, and is skipped").await;
    assert_eq!(node.metrics().await.node("npu_agent_policy_valid"), Some(1.0));
    explains(&node, "80E01801", "Level NotHandleFault").await;
    explains(&node, "80E18402", "Level RestartBusiness").await;
    explains(&node, "81078603", "Level NotHandleFault").await;

    node.blip(2, "80E00209").await;
    node.unhealthy(&[2]).await;
    let ends_in = |status: &Value| status["chips"][2]["reasons"][0]["ends_in_seconds"].as_u64();
    node.status_when("an end after the window", |status| {
        matches!(ends_in(status), Some(800..=900))
    })
    .await;
}

#[tokio::test]
async fn an_unknown_code_is_explained_in_the_drivers_words() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("raise 0 12345678 --no-event --severity critical").await;
    explains(&node, "12345678", "12345678: simulated fault in module 0x1a, sensor 0x2b").await;
    node.status_when("its level", |status| {
        status["chips"][0]["reasons"][0]["level"] == "SeparateNPU"
    })
    .await;
}
