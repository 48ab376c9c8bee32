//! `container-recovery` with the real Docker and containerd, on a lab that has no Kubernetes.

use serde_json::Value;

use crate::lab::{Background, Lab, eventually};
use crate::node::{BINARY, DRIVER, Node, SERVER};

const IMAGE: &str = "localhost/busybox:lab";
const CTR: &str = "ctr -n jobs";
/// The lab's own client and daemon.
const DOCKER: &str = "docker --config /run/lab/docker -H unix:///run/docker.sock";
/// It counts its runs in its own file system, and ends on SIGTERM.
const JOB: &str =
    "sh -c 'echo run >>/runs; echo run $(wc -l </runs); trap exit TERM; sleep 3600 & wait'";
const FLAGS: &str = "--kubelet=false --hot-reset --reset-idle=1s --poll-interval=200ms \
    --recovery-delay=500ms --evict-delay=1s --container-recovery=group --allow-unprivileged";

struct Host {
    node: Node,
    /// Each takes a process off its simulated chip once it has ended.
    watchers: Vec<Background>,
}

impl Host {
    fn up(docker: Option<&str>) -> Self {
        let node = Node::without_image(Lab::without_kubernetes(docker));
        node.install_driver(SERVER);
        node.mock("boot-time 500ms");
        // As on a real host, each chip has a device number of its own.
        node.sh("for n in {0..7}; do rm /dev/davinci$n; mknod /dev/davinci$n c 240 $n; done");
        Self { node, watchers: Vec::new() }
    }

    fn start_agent(&self) {
        self.node.sh(&format!(
            "setsid '{BINARY}' run {FLAGS} </dev/null >>background.log 2>&1 & echo $! >agent.pid"
        ));
    }

    fn kill_agent(&self) {
        self.node.sh("kill -KILL $(<agent.pid)");
    }

    fn put_on_chip(&mut self, chip: u32, pid: &str) {
        self.node.mock(&format!("add-process {chip} {pid}"));
        self.watchers.push(self.node.background(&format!(
            "sh -c 'tail -s 0.2 --pid={pid} -f /dev/null
                    \"{BINARY}\" mock --dir {DRIVER}/lib64/driver/machine end-process {chip} {pid}'"
        )));
    }

    fn recovery_when(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            let json = self.node.try_sh(&format!("'{BINARY}' status --json")).ok()?;
            let mut status: Value = serde_json::from_str(&json).ok()?;
            Some(status["container_recovery"].take()).filter(&condition)
        })
    }

    fn says(&self, words: &str) {
        self.recovery_when(words, |recovery| recovery.to_string().contains(words));
    }

    /// Waits until exactly these containers are in this state.
    fn has(&self, state: &str, expected: &[&str]) {
        self.recovery_when(&format!("{expected:?} to be {state}"), |recovery| {
            let all = recovery["containers"].as_array().into_iter().flatten();
            let in_state = all.filter(|container| container["state"] == state);
            let mut names: Vec<_> = in_state.map(|it| it["name"].as_str().unwrap()).collect();
            names.sort();
            names == expected
        });
    }

    fn has_reset_once_and_killed_nothing(&self) {
        let machine = format!("{DRIVER}/lib64/driver/machine");
        let victims =
            self.node.sh(&format!("jq -c '[.resets[].victims // []]' {machine}/state.json"));
        assert_eq!(victims, "[[]]");
    }

    fn inspect(&self, name: &str, field: &str) -> String {
        self.node.sh(&format!("{DOCKER} inspect -f '{{{{{field}}}}}' {name}"))
    }

    /// The PID and state of a task.
    fn task(&self, name: &str) -> (String, String) {
        let row =
            self.node.sh(&format!("{CTR} tasks ls | awk '$1 == \"{name}\" {{print $2, $3}}'"));
        let (pid, state) = row.split_once(' ').unwrap_or_default();
        (pid.to_owned(), state.to_owned())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Under cgroup v1 a frozen process cannot be killed, and would keep the lab from ending.
        let _ = self.node.try_sh(&format!("{CTR} tasks resume paused"));
        if std::thread::panicking() {
            let evidence = format!("grep -v 'chip [wor]' background.log; '{BINARY}' status");
            eprintln!("{}", self.node.try_sh(&evidence).unwrap_or_else(|error| error));
        }
    }
}

fn docker_recovers(version: &str) {
    let mut host = Host::up(Some(version));
    assert!(
        host.node
            .sh(&format!("{DOCKER} version -f '{{{{.Server.Version}}}}'"))
            .starts_with(version)
    );
    host.node.sh(&format!(
        "'{BINARY}' cdi --cdi-dir /etc/cdi --allow-unprivileged --driver-mounts=false"
    ));
    // Docker 20 has no CDI, and starts no privileged container on a host that lacks a capability.
    let (by_cdi, privileged) = match version {
        "20" => ("/dev/davinci6", "--device-cgroup-rule 'c *:* rw'"),
        _ => ("huawei.com/Ascend910=Ascend910-6", "--privileged"),
    };
    let containers = [
        // It ignores SIGTERM.
        (
            "job",
            "--device /dev/davinci3:/dev/davinci0 --restart always --stop-timeout 3",
            "sleep 3600",
        ),
        ("privileged", privileged, JOB),
        ("variable", "-e ASCEND_VISIBLE_DEVICES=5", JOB),
        ("cdi", &format!("--device {by_cdi}"), JOB),
        ("crashing", "--device /dev/davinci3 --restart unless-stopped", "false"),
        ("temporary", "--rm --device /dev/davinci2", JOB),
        ("monitor", privileged, JOB),
    ];
    for (name, flags, command) in containers {
        host.node.sh(&format!(
            "{DOCKER} run -d --network none --entrypoint '' --name {name} {flags} {IMAGE} {command}"
        ));
    }
    for (chip, name) in [(3, "job"), (1, "privileged"), (2, "temporary")] {
        host.put_on_chip(chip, &host.inspect(name, ".State.Pid"));
    }
    let monitor_began = host.inspect("monitor", ".State.StartedAt");
    host.node.mock("raise 3 80E18000");
    host.start_agent();
    host.says("temporary uses Ascend910-2, and would be removed");
    host.node.sh(&format!("{DOCKER} stop temporary"));

    host.says("stopping");
    host.kill_agent();
    host.start_agent();
    host.has("restarted", &["cdi", "crashing", "job", "privileged", "variable"]);
    host.has_reset_once_and_killed_nothing();
    assert_eq!(host.inspect("job", ".State.Running"), "true");
    assert_eq!(host.inspect("monitor", ".State.StartedAt"), monitor_began);
    eventually("a second run in the same container", || {
        (host.node.sh(&format!("{DOCKER} logs variable")) == "run 1\nrun 2").then_some(())
    });
}

#[test]
fn docker_20_stops_and_starts_the_containers_of_a_group() {
    docker_recovers("20");
}

#[test]
fn docker_26_stops_and_starts_the_containers_of_a_group() {
    docker_recovers("26");
}

#[test]
fn containerd_stops_and_starts_the_containers_of_a_group() {
    let mut host = Host::up(None);
    host.node
        .sh("for space in jobs k8s.io; do ctr -n $space images import /run/lab/busybox.tar; done");
    // nerdctl has a program like this one take a container's output.
    host.node.sh(
        "printf '#!/bin/sh\\nexec cat <&3 >>/var/log/logger.log 5>&-' >/run/logger; chmod +x /run/logger",
    );
    let restarts =
        "--label containerd.io/restart.status=running --label containerd.io/restart.policy=always";
    let containers = [
        // It ignores SIGTERM.
        ("job", "--device /dev/davinci3 --null-io --label nerdctl/stop-timeout=1", "sleep 3600"),
        ("logged", "--device /dev/davinci1 --log-uri file:///var/log/logged.log", JOB),
        ("logger", "--device /dev/davinci0 --log-uri binary:///run/logger", JOB),
        ("piped", "--env ASCEND_VISIBLE_DEVICES=5", JOB),
        ("paused", "--device /dev/davinci0 --null-io", JOB),
        ("temporary", "--device /dev/davinci0 --null-io --label nerdctl/auto-remove=true", JOB),
        ("restarts", &format!("--device /dev/davinci4 --null-io {restarts}"), JOB),
        ("replaced", "--device /dev/davinci6 --null-io", JOB),
        ("monitor", "--privileged --null-io", JOB),
    ];
    for (name, flags, command) in containers {
        host.node.sh(&format!("{CTR} run -d {flags} {IMAGE} {name} {command}"));
    }
    // `script` gives ctr a terminal.
    let shell = format!(
        "{CTR} run -d -t --device /dev/davinci7 --label nerdctl/stop-timeout=1 {IMAGE} shell sh"
    );
    host.node.sh(&format!("script -qec '{shell}' /dev/null </dev/null"));
    let _attached = host
        .node
        .background(&format!("{CTR} run --rm --device /dev/davinci2 {IMAGE} attached {JOB}"));
    eventually("the attached container", || (host.task("attached").1 == "RUNNING").then_some(()));
    for (chip, name) in [(3, "job"), (1, "logged"), (2, "attached")] {
        host.put_on_chip(chip, &host.task(name).0);
    }
    host.node.sh(&format!("{CTR} tasks pause paused"));
    let spared = || ["monitor", "paused", "temporary"].map(|name| host.task(name));
    let before = spared();
    host.node.sh(&format!("ctr -n k8s.io run -d --null-io {IMAGE} pod {JOB}"));
    host.node.mock("raise 3 80E18000");
    // The reset does not end while the test looks at the stopped containers.
    host.node.mock("boot-time 20s");
    host.start_agent();
    host.says("k8s.io/pod belongs to Kubernetes");
    host.node.sh("ctr -n k8s.io tasks rm -f pod");
    host.says("jobs/attached uses Ascend910-2, and has a client attached");
    host.node.sh(&format!("{CTR} tasks kill attached"));

    host.has(
        "stopped",
        &[
            "jobs/job",
            "jobs/logged",
            "jobs/logger",
            "jobs/piped",
            "jobs/replaced",
            "jobs/restarts",
            "jobs/shell",
        ],
    );
    host.kill_agent();
    host.node.sh(&format!(
        "{CTR} tasks rm replaced; {CTR} containers rm replaced; {CTR} containers create {IMAGE} replaced"
    ));
    host.start_agent();
    let restarted =
        ["jobs/job", "jobs/logged", "jobs/logger", "jobs/piped", "jobs/restarts", "jobs/shell"];
    host.has("restarted", &restarted);
    host.has("taken_over", &["jobs/replaced"]);
    host.has_reset_once_and_killed_nothing();
    eventually("a second run in the same container and log", || {
        (host.node.sh("cat /var/log/logge[dr].log") == "run 1\nrun 2\nrun 1\nrun 2").then_some(())
    });
    for name in restarted {
        assert_eq!(host.task(name.trim_start_matches("jobs/")).1, "RUNNING", "{name}");
    }
    assert_eq!((spared(), host.task("replaced").1), (before, String::new()));
    let status = format!(
        "{CTR} containers info restarts | jq -r '.Labels[\"containerd.io/restart.status\"]'"
    );
    assert_eq!(host.node.sh(&status), "running");
}
