//! A lab whose node is a simulated Ascend server, with the agent from `deploy/` on it.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::image::{self, IMAGE};
use crate::lab::{Lab, REPOSITORY, eventually};

pub const ASCEND910: &str = "huawei.com/Ascend910";
pub const BINARY: &str = env!("CARGO_BIN_EXE_npu-agent");
pub const DRIVER: &str = "/usr/local/Ascend/driver";

pub const SERVER: &str = "atlas-800t-a2";
pub const DEVICE_INFO: &str = "-n kube-system configmap/mindx-dl-deviceinfo-lab";

pub struct Node(Lab);

impl Deref for Node {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

pub fn built(path: &str) -> PathBuf {
    let file = Path::new(BINARY).parent().unwrap().join(path);
    assert!(file.exists(), "{} is missing; run `cargo test --workspace` first", file.display());
    file
}

/// The JSON that a string holds.
pub fn embedded(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap_or("null")).unwrap()
}

/// `"0,3"` as device ids.
pub fn chips(numbers: &str) -> String {
    numbers
        .split_terminator(',')
        .map(|number| format!("Ascend910-{number}"))
        .collect::<Vec<_>>()
        .join(",")
}

/// A pod that names its chips and sleeps, unprivileged.
pub fn pod(name: &str, chips: u32) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "restartPolicy": "Never",
            "containers": [{
                "name": "main",
                "image": IMAGE,
                "imagePullPolicy": "Never",
                "command": ["sh", "-c", "echo /dev/davinci[0-9]*; exec sleep 3600"],
                "resources": {"limits": {ASCEND910: chips}},
            }],
        },
    })
}

impl Node {
    /// A node with neither driver nor agent.
    pub fn bare() -> Self {
        Self::on(Lab::up())
    }

    pub fn on(lab: Lab) -> Self {
        image::load(&lab);
        Self(lab)
    }

    /// For an agent that runs on the host.
    pub fn without_image(lab: Lab) -> Self {
        Self(lab)
    }

    /// The machine lives beside the library, so that pods get both with the driver's folder.
    pub fn install_driver(&self, machine: &str) {
        let library = built("deps/libnpu_hal_mock.so");
        self.mock(&format!("create {machine}"));
        self.sh(&format!(
            "cd {DRIVER}/lib64/driver
             for node in machine/host/dev/*; do mknod -m 666 \"/dev/${{node##*/}}\" c 1 5; done
             rm machine/host{DRIVER}/lib64/driver/machine
             list=/etc/custom_process.cfg
             ! mountpoint -q $list || umount $list
             cp -r machine/host/{{etc,usr}} /
             # A pod's read-only /host does not extend to the lab's /etc, which is a mount of its own.
             [ ! -e $list ] || mount --bind -o ro $list $list
             cp '{}' libdcmi.new
             mv libdcmi.new libdcmi.so",
            library.display()
        ));
    }

    pub fn deploy(&self) {
        self.sh(&format!("kubectl apply -f '{REPOSITORY}/deploy/admission-policy.yaml'"));
        self.deploy_unconfined();
    }

    /// Without the admission policy, which needs Kubernetes 1.30.
    pub fn deploy_unconfined(&self) {
        let manifest = fs::read_to_string(format!("{REPOSITORY}/deploy/npu-agent.yaml")).unwrap();
        // The lab shares the real host's root folder.
        self.apply(
            &manifest
                .replace("  path: /user/", &format!("  path: {}/", self.scratch("user").display())),
        );
    }

    pub fn config_map(&self, namespace: &str, name: &str, labels: Value, data: Value) {
        let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
        self.apply(
            &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
                .to_string(),
        );
    }

    /// It takes effect at the agent's next start.
    pub fn configure(&self, settings: &str) {
        self.config_map("kube-system", "npu-agent", json!({}), json!({"config.yaml": settings}));
    }

    pub fn restart_agent(&self) {
        self.sh("kubectl rollout restart -n kube-system ds/npu-agent
                 kubectl rollout status -n kube-system ds/npu-agent --timeout=90s");
    }

    pub fn signal_agent(&self, signal: &str) {
        let agent = r#"'labels."io.kubernetes.container.name"==npu-agent'"#;
        self.sh(&format!("ctr tasks kill -s {signal} $(ctr containers ls -q {agent})"));
    }

    pub fn serving(machine: &str, settings: &str) -> Self {
        let node = Self::bare();
        node.install_driver(machine);
        node.configure(settings);
        node.deploy();
        node.allocatable(8);
        node
    }

    /// Read from the node, so it works while the API server is away.
    pub fn agent_log(&self) -> String {
        self.sh("cat /var/log/pods/*npu-agent*/*/*.log")
    }

    /// Waits until the device-info ConfigMap's lists, by suffix, are these.
    pub fn reports(&self, expected: &[(&str, &str)]) -> Value {
        self.until(DEVICE_INFO, &format!("{expected:?}"), |map| {
            let lists = &embedded(&map["data"]["DeviceInfoCfg"])["DeviceInfo"]["DeviceList"];
            expected.iter().all(|(suffix, ids)| lists[format!("{ASCEND910}{suffix}")] == chips(ids))
        })
    }

    pub fn mock(&self, line: &str) {
        self.sh(&format!("'{BINARY}' mock --dir {DRIVER}/lib64/driver/machine {line}"));
    }

    pub fn allocatable(&self, chips: u32) -> Value {
        let expected = chips.to_string();
        self.until("node/lab", &format!("{chips} allocatable"), |node| {
            node["status"]["allocatable"][ASCEND910] == expected.as_str()
        })
    }

    pub fn agent_pod(&self) -> Value {
        self.get("pods -n kube-system -l app.kubernetes.io/name=npu-agent")["items"][0].clone()
    }

    /// Runs the command line inside the agent's pod, as an operator would.
    pub fn agent(&self, line: &str) -> Result<String, String> {
        self.try_sh(&format!("kubectl exec -n kube-system ds/npu-agent -- npu-agent {line}"))
    }

    pub fn status_when(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            serde_json::from_str(&self.agent("status --json").ok()?).ok().filter(&condition)
        })
    }

    pub fn running(&self, name: &str) -> Value {
        self.until(&format!("pod/{name}"), "running", |pod| pod["status"]["phase"] == "Running")
    }

    pub fn run(&self, pod: &Value) -> Value {
        self.apply(&pod.to_string());
        self.running(pod["metadata"]["name"].as_str().unwrap())
    }

    pub fn exec(&self, pod: &str, line: &str) -> Result<String, String> {
        self.try_sh(&format!("kubectl exec {pod} -- sh -ec '{line}'"))
    }

    /// The first container's id and start, which a restart would change.
    pub fn incarnation(pod: &Value) -> Value {
        let container = &pod["status"]["containerStatuses"][0];
        assert!(container["state"]["running"].is_object(), "{container}");
        json!([container["containerID"], container["state"], container["restartCount"]])
    }
}
