//! Every setting, with its type, default and help text.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use npu_agent_document::{Item, Mistake};
use npu_agent_engine::policy::SECTION;
use npu_agent_model::{
    ContainerRecovery, EvictPods, Labels, Program, Rates, ResetWhenBusy, SlotSet, Taint, Value,
};
use npu_agent_probe::BackendChoice;
use npu_agent_telemetry::HealthPort;
use npu_hal::pci::Rule;

use super::load::Origin;
use super::pci;
use super::values::{
    EvictLimit, Inject, LogFormat, LogLevel, LongTime, RuntimeSockets, ShareCount,
};
use super::vendor_flags::VendorFlags;

/// Hides a setting's own `Option` from clap, which would take it for a flag without a value.
type Opaque<T> = T;

/// A setting's name in the file and in messages.
pub(super) fn key_of(field: &str) -> String {
    field.replace('_', "-")
}

/// Declares each setting once: as a flag, a variable, a key of the file and a resolved field.
///
/// A row is `name: Type = "default", "VARIABLE_SUFFIX", "help";`. The type implements [`Value`],
/// and the default is written as a user would type it. The reference page has the help text, and
/// after it the row's doc comment, if any. A line in brackets begins a section of that page.
macro_rules! settings {
    ($(
        $([$section:literal])?
        $(#[doc = $details:literal])*
        $name:ident: $type:ty = $default:literal, $env:literal, $help:literal;
    )*) => {
        #[cfg(test)]
        pub(super) const ROWS: &[super::reference::Row] = &[$(super::reference::Row {
            begins_section: concat!($($section)?),
            field: stringify!($name),
            variable_suffix: $env,
            default: $default,
            help: $help,
            details: &[$($details),*],
        }),*];

        /// The settings that one source gives.
        #[derive(Clone, Debug, Default, clap::Args)]
        pub struct Overrides {$(
            #[arg(
                long,
                env = concat!("NPU_AGENT_", $env),
                hide_env_values = true,
                value_name = "VALUE",
                value_parser = <$type>::parse,
                num_args = usize::from(!<$type>::SWITCH)..=1,
                default_missing_value = "true",
                help = match $default { "" => $help, _ => concat!($help, " [default: ", $default, "]") },
            )]
            pub $name: Option<Opaque<$type>>,)*
            #[arg(skip)]
            pub pci: Option<Vec<Rule>>,
        }

        #[derive(Clone, Debug)]
        pub struct Settings {
            $(pub $name: $type,)*
            pub pci: Vec<Rule>,
            /// `None` if no settings file was consulted, as in the demo.
            pub origin: Option<Arc<Origin>>,
            pub program: Program,
            /// Only drop-in mode has one.
            pub health_port: Option<HealthPort>,
            pub vendor_flags: VendorFlags,
        }

        impl Overrides {
            /// Reads a settings file, except for its `policy` section.
            pub(super) fn read(file: &Item) -> Result<Self, Mistake> {
                let keys = [$(stringify!($name),)* "pci", SECTION].map(key_of);
                let [$($name,)* rules, _] = file.keys(keys.each_ref().map(String::as_str))?;
                Ok(Self { $($name: $name.value()?,)* pci: pci::read(&rules)? })
            }

            #[cfg(test)]
            pub(super) fn schemas() -> Vec<(String, serde_json::Value)> {
                use super::chart_schema::Schema;
                vec![$((key_of(stringify!($name)), <$type>::schema()),)*]
            }

            /// These settings, and those of `other` where these have none.
            pub fn or(self, other: Self) -> Self {
                Self {
                    pci: self.pci.or(other.pci),
                    $($name: self.$name.or(other.$name),)*
                }
            }
        }

        impl Settings {
            /// Each setting's name and value, for a person to read.
            pub fn listing(&self) -> Vec<(String, String)> {
                let fields: &[(&str, &dyn Debug)] =
                    &[$((stringify!($name), &self.$name),)* ("pci", &self.pci)];
                fields.iter().map(|(field, value)| (key_of(field), format!("{value:?}"))).collect()
            }

            /// The names of the settings that have another value in `other`.
            pub(super) fn differences(&self, other: &Self) -> Vec<String> {
                let fields = [
                    $((stringify!($name), self.$name != other.$name),)*
                    ("pci", self.pci != other.pci),
                ];
                let different = fields.iter().filter(|(_, differs)| *differs);
                different.map(|(field, _)| key_of(field)).collect()
            }

            fn merge(flags: Overrides, file: Overrides) -> Result<Self, String> {
                Ok(Self {
                    $($name: match flags.$name.or(file.$name) {
                        Some(value) => value,
                        None => <$type>::parse($default)?,
                    },)*
                    pci: file.pci.unwrap_or_default(),
                    origin: None,
                    program: Program::Agent,
                    health_port: None,
                    vendor_flags: VendorFlags::default(),
                })
            }
        }
    };
}

settings! {
    ["Finding the chips"]
    /// See [The driver](#the-driver).
    backend: BackendChoice = "auto", "BACKEND",
        "Where chips come from: auto, ascend, pci or mock. The mock is never chosen automatically";
    host_root: PathBuf = "/", "HOST_ROOT",
        "Where the host's file system is mounted";
    driver_library: Option<PathBuf> = "", "DRIVER_LIBRARY",
        "The libdcmi.so to load, in place of searching its usual paths";
    /// It is safe only outside a container. See [Privileges](security.md#privileges).
    allow_unprivileged: bool = "false", "ALLOW_UNPRIVILEGED",
        "Open the driver without full privileges. In a container, doing so locks workloads out of the chips";
    /// It is used with `backend: mock`. See [The mock](../development/mock.md).
    mock_dir: PathBuf = "npu-mock", "MOCK_DIR",
        "The directory of the simulated server";

    ["Kubelet"]
    /// See [Hosts without Kubernetes](../host.md).
    kubelet: bool = "true", "KUBELET",
        "Serve a kubelet. Turn it off on a host with no Kubernetes, where only processes make a chip busy";
    /// It does not move with kubelet's `--root-dir`.
    device_plugin_dir: PathBuf = "/var/lib/kubelet/device-plugins", "DEVICE_PLUGIN_DIR",
        "Kubelet's directory for device plugin sockets";
    /// It tells the agent which pod has each chip, and moves with kubelet's `--root-dir`.
    pod_resources_socket: PathBuf = "/var/lib/kubelet/pod-resources/kubelet.sock", "POD_RESOURCES_SOCKET",
        "Kubelet's pod-resources socket";
    /// See [Pod labels](metrics.md#pod-labels).
    runtime_sockets: RuntimeSockets = "", "RUNTIME_SOCKETS",
        "Ask the container runtime for the pods that kubelet does not name: auto, or paths on the host";
    /// See [DRA](dra.md).
    dra: bool = "false", "DRA",
        "Serve the chips through Dynamic Resource Allocation, in place of the device plugin";
    kubelet_root: PathBuf = "/var/lib/kubelet", "KUBELET_ROOT",
        "Kubelet's --root-dir, under which the DRA sockets go";

    ["What a container gets"]
    /// See [What a container gets](scheduling.md#what-a-container-gets).
    inject: Inject = "auto", "INJECT",
        "How a container gets its chips: auto, devices, cdi, or runtime for Ascend Docker Runtime";
    driver_mounts: bool = "true", "DRIVER_MOUNTS",
        "Mount the host's driver files into containers that get chips";
    /// A CDI (Container Device Interface) spec tells the container runtime how to set a device up.
    cdi_dir: PathBuf = "/var/run/cdi", "CDI_DIR",
        "Where CDI specs are written";

    ["Sharing chips"]
    /// See [Sharing](sharing.md).
    share_count: ShareCount = "1", "SHARE_COUNT",
        "How many containers may use one chip at a time, from 1 to 100";
    /// A soft share is a quota of a chip's cores and memory, which Volcano assigns. It needs an
    /// absolute path, `volcano` and `share-count: 100`.
    soft_share_dir: Option<PathBuf> = "", "SOFT_SHARE_DIR",
        "Turns soft sharing on, and holds the files that its pods share";
    /// A vNPU is a part of a chip with its own cores and memory.
    dynamic_vnpu: bool = "false", "DYNAMIC_VNPU",
        "Make and destroy vNPUs for pods: as huawei.com/npu-core with volcano, or for claims with dra";
    /// Use it on a node that has several kinds.
    mixed_insert: bool = "false", "MIXED_INSERT",
        "Offer each kind of 310P card as a resource of its own";
    single_die: Option<bool> = "", "SINGLE_DIE",
        "Set whether the two dies of an A3 card work apart. Unset, the driver's mode is left alone";

    ["Health"]
    /// The intervals of readings, pod listings and the BMC scale with it.
    poll_interval: Duration = "1s", "POLL_INTERVAL",
        "How often each chip is asked for its health";
    /// It must be at least twice `poll-interval`.
    answer_timeout: Duration = "10s", "ANSWER_TIMEOUT",
        "How long a chip may give no answer before it is withheld";
    recovery_delay: Duration = "5s", "RECOVERY_DELAY",
        "How long a chip must be healthy before it is offered again";
    /// The setting has the vendor's name for this. See
    /// [Automatic return](faults.md#automatic-return).
    auto_stowing: bool = "true", "AUTO_STOWING",
        "Automatic return: offer a recovered chip again without an operator";
    /// The reasons are [`leftover-process`](reasons.md#leftover-process) and
    /// [`stray-process`](reasons.md#stray-process).
    process_grace: Duration = "60s", "PROCESS_GRACE",
        "How long a process may be on a chip without its pod before that is a reason";
    /// The [rules](policy.md#rules) separate a chip whose faults keep coming back.
    boot_grace: Duration = "60s", "BOOT_GRACE",
        "How long after a chip's boot its faults count towards no rule";
    /// See [Policy](policy.md).
    policy_dir: PathBuf = "/etc/npu-agent", "POLICY_DIR",
        "The directory of faultCode.json and the vendor's other policy files";
    /// Only an A3 has such [switches](fabric.md#switch-faults-a3). No pod is evicted by the agent
    /// unless `evict-pods` is on.
    switch_eviction: bool = "false", "SWITCH_EVICTION",
        "Let a switch fault make the node's chips faulty, and not only withheld";
    /// The BMC is the server's management controller. See [Host health](host-health.md).
    host_health: bool = "false", "HOST_HEALTH",
        "Read the BMC's alarms and serial number, as the vendor's NodeD does";
    /// No pod is evicted by the agent unless `evict-pods` is on.
    host_eviction: bool = "false", "HOST_EVICTION",
        "Let a BMC alarm make the node's chips faulty, and not only withheld";
    ipmi_device: PathBuf = "/dev/ipmi0", "IPMI_DEVICE",
        "The device through which the BMC is reached";

    ["Resetting chips"]
    /// A reset group is all the chips that one reset hits. The host keeps running. See
    /// [Reset](reset.md).
    hot_reset: bool = "false", "HOT_RESET",
        "Reset a faulty chip once its whole reset group is idle";
    /// The waits between resets scale with it.
    reset_idle: Duration = "60s", "RESET_IDLE",
        "How long a reset group must stay idle before it is reset";
    /// A reset has failed if its chips take longer.
    boot_timeout: Duration = "3m", "BOOT_TIMEOUT",
        "How long a chip may take to boot";
    /// `evict` needs `evict-pods`. See [A busy group](reset.md#a-busy-group).
    reset_when_busy: ResetWhenBusy = "wait", "RESET_WHEN_BUSY",
        "If pods block a reset: wait; hold, to withhold the group until they end; or evict, to evict them too";
    /// At most `24h`.
    reset_hold_timeout: LongTime = "1h", "RESET_HOLD_TIMEOUT",
        "How long reset-when-busy may withhold a busy group before it offers the healthy chips again";
    /// It needs `kubelet: false`. See [Container recovery](container-recovery.md).
    container_recovery: ContainerRecovery = "never", "CONTAINER_RECOVERY",
        "Without Kubernetes, stop containers for a reset and start them again: never, chip or group";
    /// Give an absolute path. See [Acceptance tests](acceptance.md).
    acceptance_test: Option<PathBuf> = "", "ACCEPTANCE_TEST",
        "A program on the host that a repaired or new chip must pass before it is offered";
    /// At most `24h`.
    acceptance_timeout: LongTime = "30m", "ACCEPTANCE_TIMEOUT",
        "How long acceptance-test may run";

    ["Evicting pods"]
    /// `dry-run` only reports what would be evicted. See [Eviction](eviction.md).
    evict_pods: EvictPods = "false", "EVICT_PODS",
        "Evict the pods of a faulty chip: true, false or dry-run";
    evict_delay: Duration = "10s", "EVICT_DELAY",
        "How long a chip must have been faulty before its pods are evicted or containers stopped";
    /// It counts over the whole cluster.
    evict_limit: EvictLimit = "3", "EVICT_LIMIT",
        "How many nodes may begin to evict in any 5 minutes, from 1 to 100";
    /// See [Slots](eviction.md#slots).
    evict_slots: SlotSet = "kube-system/npu-agent-eviction", "EVICT_SLOTS",
        "The Leases that enforce evict-limit, as NAMESPACE/NAME for NAME-0, NAME-1 and so on";

    ["The cluster"]
    /// See [The cluster](cluster.md).
    node_name: Option<String> = "", "NODE_NAME",
        "This node's name [default: $NODE_NAME]. Without one the API server is not used";
    node_labels: Labels = "", "NODE_LABELS",
        "More labels for the node, such as node.type=aic.ml.gpu,team=a";
    /// See [Taints](cluster.md#taints).
    taint: Option<Taint> = "", "TAINT",
        "A taint that dedicates the node, such as nvidia.com/gpu=present:NoSchedule";
    taint_when_unfit: bool = "false", "TAINT_WHEN_UNFIT",
        "Taint the node npu-agent.io/unfit:NoSchedule while no chip is offered";
    /// [MindCluster](mindcluster.md) is the vendor's suite for Kubernetes.
    mindcluster: bool = "true", "MINDCLUSTER",
        "Keep the ConfigMaps, pod annotations and job files that MindCluster uses";
    /// Volcano is a batch scheduler, and ClusterD is the part of MindCluster that gathers faults. A
    /// [repeat offender](policy.md#rules) is a chip whose fault keeps coming back.
    volcano: bool = "false", "VOLCANO",
        "Give each pod the chips that Volcano chose, and leave repeat offenders to ClusterD";
    /// These are the directories through which MindCluster's training jobs learn of faults.
    job_files_root: PathBuf = "/user", "JOB_FILES_ROOT",
        "The parent of restore/reset and cluster-info/datatrace-config";

    ["Metrics and HTTP"]
    /// `0.0.0.0` and `[::]` both mean every IPv4 address and, if the host has IPv6, every IPv6
    /// address.
    listen: SocketAddr = "0.0.0.0:8082", "LISTEN",
        "The address of /metrics, /healthz and /readyz";
    /// See [Groups and intervals](metrics.md#groups-and-intervals).
    metric_groups: Rates = "", "METRIC_GROUPS",
        "Groups of metrics to switch off or read at another interval, such as optical=off,hccs=10s";
    /// See [TLS](security.md#tls).
    tls_cert_file: Option<PathBuf> = "", "TLS_CERT_FILE",
        "Serve HTTPS with this PEM certificate chain, which is read again when it changes";
    tls_key_file: Option<PathBuf> = "", "TLS_KEY_FILE",
        "The PEM private key of tls-cert-file";
    tls_client_ca_file: Option<PathBuf> = "", "TLS_CLIENT_CA_FILE",
        "Require a client certificate from one of these PEM authorities, except for /healthz and /readyz";

    ["The agent's own files and log"]
    /// See [The state file](state.md).
    state_dir: PathBuf = "/var/lib/npu-agent", "STATE_DIR",
        "Where separations, cordons and counts are kept";
    admin_socket: PathBuf = "/run/npu-agent/admin.sock", "ADMIN_SOCKET",
        "The socket through which commands such as `status` reach the agent";
    /// The log goes to standard error.
    log_format: LogFormat = "text", "LOG_FORMAT",
        "The format of the log: text or json";
    log_level: LogLevel = "info", "LOG_LEVEL",
        "The least severe messages to log: error, warn, info or debug";
}

impl Settings {
    /// Takes each setting from `flags`, or else from `file`, or else its default.
    pub fn resolve(flags: Overrides, file: Overrides) -> Result<Self> {
        let settings = Self::merge(flags, file).map_err(anyhow::Error::msg)?;
        ensure!(
            settings.answer_timeout >= settings.poll_interval * 2,
            "answer-timeout must be at least twice poll-interval, or healthy chips would time out"
        );
        Ok(settings)
    }

    /// Where drop-in mode keeps its state and socket, since the vendor's pod can write little else.
    /// When kubelet starts it removes the sockets in its directory, but not those in
    /// subdirectories.
    pub fn drop_in_dir(&self) -> PathBuf {
        self.device_plugin_dir.join("npu-agent")
    }

    pub fn drop_in_socket(&self) -> PathBuf {
        self.drop_in_dir().join("admin.sock")
    }

    /// For a command that is run in the pod of `device-plugin`. If the admin socket is the default
    /// one and is missing, and the drop-in's exists, this switches to the drop-in's.
    pub fn detect_drop_in(self) -> Self {
        let drop_in_socket = self.drop_in_socket();
        let is_default = Self::merge(Overrides::default(), Overrides::default())
            .is_ok_and(|defaults| defaults.admin_socket == self.admin_socket);
        if is_default && !self.admin_socket.exists() && drop_in_socket.exists() {
            Self { admin_socket: drop_in_socket, program: Program::DevicePlugin, ..self }
        } else {
            self
        }
    }
}
