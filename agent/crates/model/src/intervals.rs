//! Every period that scales with the `poll-interval` setting.

use std::time::Duration;

/// Each field says what it is for; [`Intervals::new`] says how many polls it is.
#[derive(Clone, Copy, Debug)]
pub struct Intervals {
    // The core.
    /// The longest that the engine sleeps. It is just over a poll, so a poll usually comes first.
    pub longest_sleep: Duration,
    /// A longer gap between two runs of the engine means that the agent itself was not running.
    pub stall: Duration,
    /// This much of a stall still counts, so that a hung chip is found on a starved host too.
    pub stall_counted: Duration,
    /// Two reports that a chip is gone must be this far apart to count as two.
    pub confirm_lost: Duration,
    /// The shortest round of hang detection. A shorter one would prove nothing.
    pub hang_round: Duration,
    /// A sign of degradation ends when its readings have been missing for this long.
    pub forget_degradation: Duration,
    /// The shortest time between two changes of the evidence that is shown for one.
    pub refresh_evidence: Duration,
    /// A new process is matched to the chip's pods for this long, since both lists lag.
    pub match_process: Duration,
    /// Between two attempts to create or destroy one vNPU.
    pub vnpu_retry: Duration,
    /// The time for polls to show the effect of a reset.
    pub reset_settle: Duration,
    /// A chip is withheld for at least this long before its acceptance test starts.
    pub test_settle: Duration,
    /// The first wait after an inconclusive acceptance test.
    pub test_retry: Duration,
    /// The last switch alarms stay in force for this long while the switches cannot be read.
    pub keep_switch_alarms: Duration,
    /// The same for the BMC, which takes minutes to restart.
    pub keep_host_alarms: Duration,
    /// The first delay before an eviction that was refused is tried again.
    pub eviction_retry_first: Duration,
    pub eviction_retry_longest: Duration,

    // Readings.
    /// Sensors, memory and processes.
    pub frequent_readings: Duration,
    /// The load of a chip at rest: one with no process, no load and no fault.
    pub resting_load: Duration,
    /// The memory of a chip at rest.
    pub resting_memory: Duration,
    /// A chip counts as busy, or as troubled, for this long after the last sign of that.
    pub until_resting: Duration,
    /// The fault codes of a chip without an alarm are read, in case an event was lost.
    pub code_listing: Duration,
    /// ECC counts, the network and the link groups.
    pub slow_readings: Duration,
    /// A link that has just changed is read again this soon.
    pub link_recheck: Duration,
    /// The link groups start this long after a poll, so that they can reuse its answers.
    pub link_readings_offset: Duration,

    // The probe and its supervisor.
    /// The probe batches readings and unchanged health results for up to this long.
    pub report_batch: Duration,
    /// A new probe's readings start this late, so that registration with kubelet comes first.
    pub takeover_pause: Duration,
    /// The probe reports the chips that it has found, and checks the host for changes.
    pub discovery: Duration,
    /// The probe reads each chip's description again.
    pub description: Duration,
    pub vnpu_listing: Duration,
    /// The same for a chip without vNPUs, while no device node appears on the host.
    pub whole_chip_listing: Duration,
    /// The faults of a card's controller are read.
    pub controller_check: Duration,
    /// The first delay before the driver is opened again, or asked again for fault events.
    pub driver_retry_first: Duration,
    /// The longest such delay, and the longest before a source of alarms is tried again.
    pub driver_retry_longest: Duration,
    /// A host without devices is checked for new ones.
    pub absent_driver_check: Duration,
    /// Between two rescans for chips that a reset left off the bus.
    pub rescan: Duration,
    /// A failed reading is shown as a problem for this long.
    pub keep_reading_failure: Duration,
    pub switch_read: Duration,
    pub bmc_read: Duration,
    pub host_links_read: Duration,
    /// Docker and containerd are listed, while `container-recovery` has work.
    pub container_listing: Duration,

    // Files.
    pub policy_files_check: Duration,
    /// The state file is compared with what was written, or a failed write is tried again.
    pub store_check: Duration,
    /// The state file's spare is brought up to date this long after a write.
    pub store_catch_up: Duration,
    /// `status` says for this long that a missing state file was recovered.
    pub keep_state_notice: Duration,
    pub cdi_specs_check: Duration,
    pub quota_files_sweep: Duration,
    /// A job's files are kept for this long after its last pod has left the node.
    pub keep_job_files: Duration,

    // Kubelet and the API server.
    pub kubelet_socket_check: Duration,
    pub pod_resources_listing: Duration,
    /// Prepared claims are compared with the API server's.
    pub claims_sweep: Duration,
    /// An object that the agent may not watch is read at this interval.
    pub object_poll: Duration,
    /// The same for a ConfigMap of policy, which seldom changes.
    pub policy_poll: Duration,
    /// ClusterD's policy is read at this interval while all chips are offered.
    pub rare_policy_poll: Duration,
    /// Without Volcano, the device info is read at this interval while no chip is separated.
    pub rare_device_info_poll: Duration,
    /// Kubelet is asked again about a pod that it does not list yet.
    pub pod_annotation_retry: Duration,
    /// After the API server forbids an Event.
    pub event_retry: Duration,
    /// The shortest time between two writes of the Events that wait.
    pub event_file_pause: Duration,
    /// Under Volcano, the device-info ConfigMap is written at least this often.
    pub device_info_refresh: Duration,
    /// The limits on eviction are checked again while the node has a permit.
    pub permit_refresh: Duration,
    /// The first delay before a refused node asks for a permit again, and the longest.
    pub permit_retry_first: Duration,
    pub permit_retry_longest: Duration,
    /// Another agent's count of too many faulty nodes is believed for this long.
    pub shared_node_count: Duration,
    /// The number of NPU nodes is read again.
    pub node_total: Duration,
}

impl Intervals {
    pub fn new(poll: Duration) -> Self {
        Self {
            longest_sleep: poll * 11 / 10,
            stall: poll * 2,
            stall_counted: poll / 2,
            confirm_lost: poll / 2,
            hang_round: poll * 50,
            forget_degradation: poll * 600,
            refresh_evidence: poll * 30,
            match_process: poll * 15,
            vnpu_retry: poll * 5,
            reset_settle: poll * 2,
            test_settle: poll * 2,
            test_retry: poll * 60,
            keep_switch_alarms: poll * 120,
            keep_host_alarms: poll * 600,
            eviction_retry_first: poll * 2,
            eviction_retry_longest: poll * 30,

            frequent_readings: poll * 5,
            resting_load: poll * 3,
            resting_memory: poll * 30,
            until_resting: poll * 10,
            code_listing: poll * 5,
            slow_readings: poll * 60,
            link_recheck: poll * 5,
            link_readings_offset: poll / 10,

            report_batch: poll / 40,
            takeover_pause: poll / 20,
            discovery: poll * 5,
            description: poll * 60,
            vnpu_listing: poll * 5,
            whole_chip_listing: poll * 60,
            controller_check: poll * 5,
            driver_retry_first: poll * 2,
            driver_retry_longest: poll * 60,
            absent_driver_check: poll * 5,
            rescan: poll * 10,
            keep_reading_failure: poll * 10,
            switch_read: poll,
            bmc_read: poll * 60,
            host_links_read: poll * 10,
            container_listing: poll * 5,

            policy_files_check: poll * 5,
            store_check: poll * 5,
            store_catch_up: poll,
            keep_state_notice: poll * 300,
            cdi_specs_check: poll * 5,
            quota_files_sweep: poll * 5,
            keep_job_files: poll * 30,

            kubelet_socket_check: poll * 5,
            pod_resources_listing: poll * 5,
            claims_sweep: poll * 60,
            object_poll: poll * 5,
            policy_poll: poll * 30,
            rare_policy_poll: poll * 300,
            rare_device_info_poll: poll * 100,
            pod_annotation_retry: poll / 2,
            event_retry: poll * 3,
            event_file_pause: poll * 2,
            device_info_refresh: poll * 300,
            permit_refresh: poll * 5,
            permit_retry_first: poll,
            permit_retry_longest: poll * 30,
            shared_node_count: poll * 15,
            node_total: poll * 60,
        }
    }
}
