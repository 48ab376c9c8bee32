//! Gives each of the other crates the settings that it needs. None of them knows [`Settings`].

use npu_agent_api::containers::ContainersConfig;
use npu_agent_cluster::ClusterConfig;
use npu_agent_engine::EngineConfig;
use npu_agent_engine::policy::{OverridesFile, PolicyConfig};
use npu_agent_model::{Recovery, Timing};
use npu_agent_plugin::PluginConfig;
use npu_agent_probe::DriverConfig;
use npu_agent_telemetry::TlsConfig;

use super::settings::Settings;
use super::settings_file::SettingsFile;
use super::values::Inject;

impl Settings {
    pub fn timing(&self) -> Timing {
        Timing {
            poll_interval: self.poll_interval,
            answer_timeout: self.answer_timeout,
            recovery_delay: self.recovery_delay,
            process_grace: self.kubelet.then_some(self.process_grace),
            boot_grace: self.boot_grace,
            boot_timeout: self.boot_timeout,
            reset_idle: self.reset_idle,
            rates: self.metric_groups,
        }
    }

    pub fn recovery(&self) -> Recovery {
        Recovery {
            evict_pods: self.evict_pods,
            evict_delay: self.evict_delay,
            evict_limit: self.evict_limit.0,
            reset_when_busy: self.reset_when_busy,
            reset_hold_timeout: self.reset_hold_timeout.0,
            container_recovery: self.container_recovery,
            has_acceptance_test: self.acceptance_test.is_some(),
            acceptance_timeout: self.acceptance_timeout.0,
        }
    }

    pub fn engine_config(&self) -> EngineConfig {
        EngineConfig {
            timing: self.timing(),
            mode: self.mode(),
            recovery: self.recovery(),
            drivers: self.drivers(),
            program: self.program,
            registers: self.registers(),
            http_address: self.listen,
        }
    }

    pub fn policy_config(&self) -> PolicyConfig {
        PolicyConfig {
            program: self.program,
            timing: self.timing(),
            in_cluster: self.node_name.is_some(),
            link_down_timeout: self.vendor_flags.link_down_timeout,
            policy_dir: self.policy_dir.clone(),
            mindcluster: self.mindcluster,
            volcano: self.volcano,
            hot_reset: self.hot_reset,
            auto_stowing: self.auto_stowing,
            switch_eviction: self.switch_eviction,
            host_health: self.host_health,
            host_eviction: self.host_eviction,
            file: self.origin.as_ref().map(|origin| overrides_file(origin.file.clone())),
        }
    }

    pub fn driver_config(&self) -> DriverConfig {
        DriverConfig {
            backend: self.backend,
            allow_unprivileged: self.allow_unprivileged,
            dynamic_vnpu: self.dynamic_vnpu,
            mixed_insert: self.mixed_insert,
            single_die: self.single_die,
            program: self.program,
            pci: self.pci.clone(),
            host_root: self.host_root.clone(),
            driver_library: self.driver_library.clone(),
            mock_dir: self.mock_dir.clone(),
            ipmi_device: self.ipmi_device.clone(),
            soft_share_dir: self.soft_share_dir.clone(),
            node_name: self.node_name.clone(),
            share_count: self.share_count.0,
            drivers: self.drivers(),
            timing: self.timing(),
        }
    }

    pub fn cluster_config(&self) -> ClusterConfig {
        ClusterConfig {
            recovery: self.recovery(),
            simulated: self.backend == npu_agent_probe::BackendChoice::Mock,
            state_dir: self.state_dir.clone(),
            program: self.program,
            mindcluster: self.mindcluster,
            volcano: self.volcano,
            host_health: self.host_health,
            auto_stowing: self.auto_stowing,
            hot_reset: self.hot_reset,
            evict_slots: self.evict_slots.clone(),
            taint_when_unfit: self.taint_when_unfit,
            node_name: self.node_name.clone(),
            node_labels: self.node_labels.clone(),
            taint: self.taint.clone(),
            job_files_root: self.job_files_root.clone(),
            pod_resources_socket: self.pod_resources_socket.clone(),
            timing: self.timing(),
        }
    }

    pub fn plugin_config(&self) -> PluginConfig {
        PluginConfig {
            kubelet: self.kubelet,
            dra: self.dra,
            volcano: self.volcano,
            dynamic_vnpu: self.dynamic_vnpu,
            driver_mounts: self.driver_mounts,
            node_name: self.node_name.clone(),
            host_root: self.host_root.clone(),
            kubelet_root: self.kubelet_root.clone(),
            device_plugin_dir: self.device_plugin_dir.clone(),
            pod_resources_socket: self.pod_resources_socket.clone(),
            runtime_sockets: self.runtime_sockets.0.clone(),
            cdi_dir: self.cdi_dir.clone(),
            soft_share_dir: self.soft_share_dir.clone(),
            registers: self.registers(),
            inject_through_runtime: self.injects_through_runtime(),
            inject_through_cdi: self.inject == Inject::Cdi,
        }
    }

    pub fn containers_config(&self) -> ContainersConfig {
        ContainersConfig {
            host_root: self.host_root.clone(),
            sockets: self.runtime_sockets.0.clone(),
            answer_timeout: self.answer_timeout,
        }
    }

    pub fn tls_config(&self) -> TlsConfig {
        TlsConfig {
            cert_file: self.tls_cert_file.clone(),
            key_file: self.tls_key_file.clone(),
            client_ca_file: self.tls_client_ca_file.clone(),
            reload_interval: self.poll_interval,
        }
    }
}

/// Lets the engine read the file's `policy` section again, without knowing the rest of its format.
fn overrides_file(file: SettingsFile) -> OverridesFile {
    OverridesFile {
        path: file.path().to_owned(),
        check: Box::new(move |contents| file.parse(contents).map(drop)),
    }
}
