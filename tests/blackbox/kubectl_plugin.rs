//! The plugin's name and `--node`, with a script in kubectl's place. `tests/cluster` has the real one.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::node::*;

/// It notes its arguments, answers `get` from files, and runs `exec` by the script named after the pod.
const KUBECTL: &str = r#"
echo "$*" >>kubectl.log
while [ "$1" != get ] && [ "$1" != exec ]; do shift; done
[ "$1" = get ] && exec cat "$2.json"
pod=$4
while [ "$1" != -- ]; do shift; done
shift 2
sh "$pod.sh" "$@" && exit
code=$?
echo "command terminated with exit code $code" >&2
exit $code"#;

struct Laptop(Node);

impl Laptop {
    fn beside(node: Node) -> Self {
        node.install_script("/bin/kubectl", KUBECTL);
        for name in ["kubectl-npu", "kubectl_complete-npu"] {
            symlink(BINARY, node.path(name)).unwrap();
        }
        let laptop = Self(node);
        laptop.write("agent.sh", &format!("exec '{BINARY}' \"$@\""));
        laptop.write("node.json", "{}");
        laptop.list_pods(&[agent_pod("agent")]);
        laptop
    }

    fn write(&self, name: &str, contents: &str) {
        fs::write(self.0.path(name), contents).unwrap();
    }

    fn list_pods(&self, pods: &[Value]) {
        self.write("pods.json", &json!({"items": pods}).to_string());
    }

    /// The exit code, standard output and standard error.
    async fn run_as(&self, program: &str, words: &[&str]) -> (i32, String, String) {
        let mut command = self.0.wrapped(self.0.path(program).to_str().unwrap());
        command.env("PATH", format!("{}:/bin:/usr/bin", self.0.host_path("/bin").display()));
        let output = command.args(words).output().await.unwrap();
        (output.status.code().unwrap(), text(&output.stdout), text(&output.stderr))
    }

    async fn npu(&self, line: &str) -> (i32, String, String) {
        self.run_as("kubectl-npu", &Vec::from_iter(line.split(' '))).await
    }

    async fn refuses(&self, line: &str, words: &str) {
        let (code, _, error) = self.npu(line).await;
        assert!(code != 0 && error.contains(words), "{line}: {error}");
    }
}

fn agent_pod(name: &str) -> Value {
    json!({
        "metadata": {"name": name, "namespace": "npu", "labels": {"npu-agent.io/agent": "x"}},
        "spec": {"containers": [{"name": "npu-agent"}], "volumes": [{"name": "host", "hostPath": {"path": "/"}}]},
        "status": {
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": "npu-agent", "state": {"running": {}}}],
        },
    })
}

fn changed(mut pod: Value, pointer: &str, value: Value) -> Value {
    *pod.pointer_mut(pointer).unwrap() = value;
    pod
}

#[tokio::test]
async fn a_command_runs_on_the_node_with_its_words_output_and_exit_code() {
    let laptop = Laptop::beside(Node::running(SERVER, &[]).await);
    let note = "$(id) 'a'; --node b";
    let words = [
        "--context",
        "prod",
        "cordon",
        "3",
        "--note",
        note,
        "--node=node/a",
        "-nnpu",
        "--as",
        "li",
    ];
    assert_eq!(laptop.run_as("kubectl-npu", &words).await.0, 0);
    let log = fs::read_to_string(laptop.0.path("kubectl.log")).unwrap();
    let expected = [
        "--context=prod --as=li get pods --namespace=npu --field-selector=spec.nodeName=a --output=json",
        &format!(
            "--context=prod --as=li exec --namespace npu agent --container npu-agent -- npu-agent cordon 3 --note {note}"
        ),
    ];
    assert_eq!(Vec::from_iter(log.lines()), expected);
    assert!(laptop.run_as(BINARY, &["status", "--node", "a"]).await.1.contains(note));

    let local = laptop.0.fail("uncordon 99").await.replace("npu-agent: ", "kubectl npu: ");
    assert_eq!(laptop.npu("uncordon 99 --node a").await, (1, String::new(), local));
    laptop.write("agent.sh", "exit 7");
    assert_eq!(laptop.npu("doctor --node a").await, (7, String::new(), String::new()));
}

#[tokio::test]
async fn a_bundle_arrives_byte_for_byte_in_a_file_on_the_laptop_or_not_at_all() {
    let laptop = Laptop::beside(Node::new(SERVER));
    laptop.0.remove_tool();
    laptop.write("agent.sh", &format!("echo \"$*\" >words; '{BINARY}' \"$@\" | tee sent"));
    let (code, output, _) = laptop.npu("bundle --output here.tar.gz --node a --timeout=1m").await;
    let read = |name| fs::read(laptop.0.path(name)).unwrap();
    assert_eq!((code, &*output, &*text(&read("words"))), (0, "", "bundle --timeout=1m\n"));
    assert!(read("here.tar.gz") == read("sent"));
    crate::bundle::Bundle::unpack(&read("sent")).has("doctor.txt", "driver");

    laptop.write("agent.sh", "head -c -1 sent");
    laptop.refuses("bundle --node a --output=cut.tar.gz", "cut short").await;
    assert!(!laptop.0.path("cut.tar.gz").exists());
}

#[tokio::test]
async fn every_node_command_takes_the_flag_and_the_plugin_asks_for_it() {
    let laptop = Laptop::beside(Node::new(SERVER));
    laptop.write("agent.sh", "echo \"$@\"");
    for line in [
        "status",
        "cordon 1",
        "history 1 --since 2d",
        "uncordon 1",
        "test 1",
        "release 1",
        "reset 1",
        "report 1 --json",
        "pause",
        "resume",
        "doctor",
        "check-config",
        "mock record",
    ] {
        assert_eq!(laptop.npu(&format!("{line} --node a")).await.1, format!("{line}\n"));
        laptop.refuses(line, "is about one node: add --node NODE").await;
    }
    // After the command that has an `--as` of its own, the flag is not kubectl's.
    assert_eq!(
        laptop.npu("--as li mock drop 1 --as absent --node a").await.1,
        "mock drop 1 --as absent\n"
    );
    laptop.write("values.yaml", "");
    for line in ["explain 80E18402", "check-config values.yaml"] {
        assert_eq!(laptop.npu(line).await.0, 0, "{line}");
    }
    assert!(laptop.npu("status --help").await.1.contains("Usage: kubectl npu status"));
    laptop.refuses("run", "use `npu-agent run`").await;
    laptop.refuses("why job --node a", "does not take --node").await;
    laptop.refuses("status --node", "a value is required for '--node <NODE>'").await;
    laptop.refuses("status --node a,b", "is not a node's name").await;
    assert!(laptop.0.fail("status --context a").await.contains("only together with --node"));

    laptop.write("nodes.json", "node/a1\nnode/b1\n");
    for (words, expected) in [
        (&["unc"][..], "uncordon"),
        (&["status", "--no"], "--node"),
        (&["status", "--node", "a"], "a1"),
    ] {
        assert_eq!(
            laptop.run_as("kubectl_complete-npu", words).await.1,
            format!("{expected}\n:4\n")
        );
    }
}

#[tokio::test]
async fn the_pod_that_holds_the_state_is_chosen() {
    let laptop = Laptop::beside(Node::new(SERVER));
    laptop.write("old.sh", "echo old");
    laptop.write("new.sh", "exit 1");
    laptop.write("tenant.sh", "echo tenant");
    let tenant = changed(agent_pod("tenant"), "/spec/volumes", json!([]));
    for labels in
        [json!({"app.kubernetes.io/name": "npu-agent"}), json!({"name": "ascend-device-plugin-ds"})]
    {
        let mut old = changed(agent_pod("old"), "/metadata/labels", labels);
        old["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
        laptop.list_pods(&[tenant.clone(), agent_pod("new"), old]);
        assert_eq!(laptop.npu("cordon 1 --node a").await.1, "old\n");
    }
}

#[tokio::test]
async fn a_node_without_a_live_agent_says_why() {
    let laptop = Laptop::beside(Node::new(SERVER));
    let line = "status --node a";
    laptop.write(
        "agent.sh",
        "echo 'exec: \"npu-agent\": executable file not found in $PATH' >&2; exit 1",
    );
    laptop.list_pods(&[changed(
        agent_pod("agent"),
        "/metadata/labels",
        json!({"name": "ascend-device-plugin-ds"}),
    )]);
    laptop.refuses(line, "runs the vendor's device plugin, in npu/agent").await;

    let crashing = json!([{
        "name": "npu-agent",
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1}},
    }]);
    laptop.list_pods(&[changed(
        agent_pod("agent"),
        "/status",
        json!({"containerStatuses": crashing}),
    )]);
    laptop.refuses(line, "not running: CrashLoopBackOff; it last exited with code 1. See `kubectl logs -n npu agent`").await;

    laptop.list_pods(&[]);
    laptop.refuses(line, "node a has no pod of npu-agent in any namespace").await;
    laptop.write(
        "node.json",
        r#"{"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}"#,
    );
    laptop.refuses(line, "node a is not Ready").await;
    laptop.write("node.json", "");
    laptop.refuses(line, "the cluster has no node a").await;
    laptop.write("pods.json", "");
    laptop.refuses(line, "name it with -n").await;
}

#[tokio::test]
async fn a_watch_outlasts_its_pod() {
    let laptop = Laptop::beside(Node::new(SERVER));
    laptop.write(
        "agent.sh",
        "[ \"$3\" = --help ] && exit 2; echo first; echo 'echo second $3; exit 130' >next.sh; mv next.sh agent.sh; exit 137",
    );
    assert_eq!(
        laptop.npu("status --watch --node a").await,
        (130, "first\nsecond\n".into(), String::new())
    );
}
