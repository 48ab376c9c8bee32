use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use crate::node::*;

#[tokio::test]
async fn it_knows_its_version() {
    let expected = format!("npu-agent {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(Node::new(SERVER).succeed("--version").await, expected);
}

#[tokio::test]
async fn bad_settings_are_refused_by_name_and_line() {
    let node = Node::new(SERVER);
    for (file, words) in [
        (
            "inject: auto\n\nlog-fromat: json\n",
            ["log-fromat: unknown key; did you mean log-format?", "line 3"],
        ),
        (
            "# a comment\ninject: cdo\n",
            ["\"cdo\" is not one of auto, devices, cdi, runtime", "line 2"],
        ),
        ("recovery-delay: 5\n", ["\"5\" is not a time", "line 1"]),
        ("inject: auto\ninject: devices\n", ["duplicate", "line 2"]),
        ("taint: gpu:Never\n", ["\"Never\" is not one of NoSchedule", "line 1"]),
        ("node-labels: a=b, c=d e\n", ["\"d e\" is not a value", "line 1"]),
        ("volcano: true\n", ["volcano needs", "NODE_NAME"]),
        ("answer-timeout: 60ms\n", ["answer-timeout", "twice poll-interval"]),
        (&"#".repeat(2 << 20), ["settings.yaml", "over 1 MiB"]),
    ] {
        fs::write(node.path("settings.yaml"), file).unwrap();
        let error = node.fail("run --config settings.yaml").await;
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
    assert!(node.fail("run --config absent.yaml").await.contains("absent.yaml: No such file"));
}

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_a_file_as_windows_saves_it() {
    let mut node = Node::new(SERVER);
    let file =
        "\u{feff}log-format: JSON\r\ndriver-mounts: No\r\nlisten: 127.0.0.2:0\r\nlog-level:\r\n";
    fs::write(node.path("settings.yaml"), file).unwrap();
    for (flag, address) in [("--inject=auto", "127.0.0.1:"), ("--listen=127.0.0.3:0", "127.0.0.3:")]
    {
        node.start(&["--config=settings.yaml", flag]);
        node.unhealthy(&[]).await;
        assert!(node.status().await["http_address"].as_str().unwrap().starts_with(address));
        let (_, response) = node.kubelet.admit("job", ASCEND910, 1).await.unwrap();
        assert!(response.mounts.is_empty());
        node.stop(Signal::SIGTERM).await;
    }
    let entries: Vec<Value> =
        node.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        entries
            .iter()
            .any(|entry| entry["message"] == "allocated" && entry["chips"] == "Ascend910-1")
    );
}

#[tokio::test]
async fn status_says_why_capacity_fell() {
    let node = Node::running(SERVER, &[]).await;
    node.admit("train", 4).await;
    node.mock("raise Ascend910-3 0x80e18402").await;
    node.status_when("both", |status| {
        status["chips"][3]["must_leave"] == true && status["chips"][3]["pods"][0].is_object()
    })
    .await;
    let table = node.succeed("status").await;
    for words in [
        "7 of 8 chips offered, driver 24.1.0",
        "Ascend910-3 is FAULTY:\n  fault 80E18402 (SeparateNPU): HBM: 64 rows retired",
        "ends when the driver clears it",
        "Kubelet will not evict default/train",
    ] {
        assert!(table.contains(words), "{table}");
    }
    assert_eq!(node.path("admin.sock").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn mistakes_are_explained() {
    let node = Node::new("atlas-300i-pro");
    for (line, words) in [
        ("status", "cannot reach an agent at"),
        ("mock raise 1 80E18402", "no chip 1; it has 0, 2, 3, 5"),
        ("mock raise 0 hot", "not a fault code"),
        ("mock clear 0 80E18402", "chip 0 has no fault 80E18402"),
        ("mock create", "is not empty"),
        ("mock --dir new create atlas-1", "not in `npu-agent mock list`"),
        ("mock --dir new crash", "no machine in new"),
    ] {
        let error = node.fail(line).await;
        assert!(error.contains(words), "{line}: {error}");
    }
}

#[tokio::test]
async fn the_demo_tells_its_story_and_its_hint_works() {
    let node = Node::new(SERVER);
    let mut demo = node
        .command(&["demo"])
        .env("TMPDIR", node.path(""))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let mut until = async |words: &str| loop {
        let line = timeout(PATIENCE, lines.next_line()).await.expect(words).unwrap().expect(words);
        if line.contains(words) {
            break line;
        }
    };
    until("Page:     http://127.0.0.1:").await;
    until("Metrics:  curl http://127.0.0.1:").await;
    let hint = until("Try:").await;
    until("pod train-1 asks for 4 and gets Ascend910-0, Ascend910-1, Ascend910-2, Ascend910-3")
        .await;
    until("pod serve-2 leaves its Service").await;
    until("the agent evicts pod serve-2").await;
    assert!(!until("pod serve-3 asks for 2 and gets").await.contains("Ascend910-5"));
    until("the reset of Ascend910-5: succeeded").await;
    until("the test of Ascend910-5: passed").await;
    until("every chip is offered again").await;
    node.succeed(hint.split_once(BINARY).unwrap().1.trim()).await;
    until("Unhealthy: Ascend910-0").await;

    signal(demo.id().unwrap(), Signal::SIGINT);
    assert!(demo.wait().await.unwrap().success());
    assert!(node.succeed("demo --for 1500ms").await.contains("simulated Atlas 800T A2"));
    assert!(
        !fs::read_dir(node.path(""))
            .unwrap()
            .any(|entry| text(entry.unwrap().file_name().as_encoded_bytes()).contains("demo"))
    );
}

#[test]
fn completions_offer_commands_and_flags() {
    let script = format!(
        "source <('{}' completions bash)
         complete_last() {{
           COMP_WORDS=(npu-agent \"$@\") COMP_CWORD=$#
           _npu__agent npu-agent \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"
           echo \"${{COMPREPLY[*]}}\"
         }}
         complete_last unc
         complete_last run --hot",
        env!("CARGO_BIN_EXE_npu-agent")
    );
    let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "uncordon\n--hot-reset\n", "{output:?}");
}
