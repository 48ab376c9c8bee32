//! Every metric of the agent's own.
//!
//! A row is `CONSTANT: Type = "name" {labels} "HELP text";`. Its doc comment is its meaning in
//! `docs/reference/agent-metrics.md`, and a line in brackets names the part of that page which the
//! rows below it go to. A released name, type, set of labels or HELP text never changes.

use super::{Counter, Declaration, Gauge, Histogram};

declare! {
    ["chip-state"]
    /// 1 while the chip is offered: new pods can get it. 0 while it is withheld or faulty.
    CHIP_OFFERED: Gauge = "npu_agent_chip_offered" {chip, id}
        "1 while new work may land on the chip";
    /// 1 while the chip is faulty: new pods cannot get it, and running pods should leave it.
    CHIP_MUST_LEAVE: Gauge = "npu_agent_chip_must_leave" {chip, id}
        "1 while running work must leave the chip";
    /// 0 while the chip has a network fault at a [level](faults.md#levels) above `NotHandleFault`,
    /// and otherwise 1.
    CHIP_NETWORK_HEALTHY: Gauge = "npu_agent_chip_network_healthy" {chip, id}
        "0 while a network fault is above NotHandleFault";
    /// When a [reason](reasons.md) of the chip began, in Unix time. `kind` is the reason's name.
    /// Each of the chip's 8 worst reasons has one series for each pod on the chip.
    CHIP_REASON_START_TIME_SECONDS: Gauge = "npu_agent_chip_reason_start_time_seconds"
        {chip, id, kind, impact, code, level, meaning, namespace, pod_name}
        "When each of a chip's reasons began";
    /// The time until a chip that is not offered is offered again by itself. Absent while a fault
    /// is active or an operator is needed.
    CHIP_RELEASE_SECONDS: Gauge = "npu_agent_chip_release_seconds" {chip, id}
        "Time until a withheld chip is offered again, if nothing else happens";
    /// Faults that have begun, by their [level](faults.md#levels) when first seen. A fault that
    /// both an event and a poll show counts once.
    CHIP_FAULTS_TOTAL: Counter = "npu_agent_chip_faults_total" {chip, id, level}
        "Occurrences of faults, by their level when first seen";
    /// How many pods of one namespace were on the chip while a fault made it faulty, or 0 if the
    /// chip had no pod. `pod_name` is the first of them. The series stays for 5 minutes after the
    /// fault or the pods have gone, so that [alerts](../alerts.md#what-pages) see it. An alarm of
    /// the whole node shows on one chip. A chip has at most 8 series for pods while it is not
    /// cordoned, and 8 others.
    CHIP_RECENT_FAULT_PODS: Gauge = "npu_agent_chip_recent_fault_pods"
        {chip, id, code, meaning, cordoned, namespace, pod_name}
        "Pods of one namespace that a fault hit, until 5 minutes after the fault or the pods";
    /// 1 for each sign of [degradation](degradation.md) that the chip shows, and otherwise absent.
    CHIP_DEGRADED: Gauge = "npu_agent_chip_degraded" {chip, id, kind, meaning, impact}
        "1 for each sign of degradation that the chip shows";

    ["chip-use"]
    /// How long the chip has had no load while this pod has had it. 0 while it is busy. Absent
    /// without a fresh reading of the load, and starts again after a gap in the readings.
    CHIP_IDLE_SECONDS: Gauge = "npu_agent_chip_idle_seconds" {chip, id, namespace, pod_name}
        "Time for which an allocated chip has had no load under its pod";
    /// The energy that the chip has used, summed from consecutive readings of its power. A gap in
    /// the readings adds nothing, and the series is absent without a fresh one. The chips of a 310P
    /// card share the card's energy equally, so a sum over chips is right.
    CHIP_ENERGY_JOULES_TOTAL: Counter = "npu_agent_chip_energy_joules_total" {chip, id}
        "Energy used while power could be read; chips with one sensor share it equally";
    /// Errors in a 310P's DDR memory since the chip booted. `bits` is `single` or `multiple`.
    CHIP_DDR_ECC_ERRORS_TOTAL: Counter = "npu_agent_chip_ddr_ecc_errors_total" {chip, id, bits}
        "DDR errors since boot";
    /// Allocations whose chips span more [interconnect groups](scheduling.md#placement) than their
    /// number needs.
    SPLIT_PLACEMENTS_TOTAL: Counter = "npu_agent_split_placements_total" {}
        "Allocations that span more wiring groups than their size needs";

    ["repair"]
    /// 1 while `hot-reset` is on and the chip needs a [reset](reset.md) that cannot start.
    CHIP_AWAITS_RESET: Gauge = "npu_agent_chip_awaits_reset" {chip, id}
        "1 while the agent would reset the chip, and cannot";
    /// Resets to repair the chip. `outcome` is `succeeded`, `failed` or `called_off` (cancelled).
    CHIP_RESETS_TOTAL: Counter = "npu_agent_chip_resets_total" {chip, id, outcome}
        "Resets made to repair the chip";
    /// [Acceptance tests](acceptance.md) of the chip. `outcome` is `passed`, `failed` or
    /// `inconclusive`.
    CHIP_TESTS_TOTAL: Counter = "npu_agent_chip_tests_total" {chip, id, outcome}
        "Acceptance tests of the chip";
    /// Pods that were due for [eviction](eviction.md). `outcome` is `evicted`, `dry-run` (it would
    /// have been evicted) or `held` (its eviction was blocked, counted once for each cause). Absent
    /// until there is one. Beyond 128 series, `code` is `other`.
    EVICTIONS_TOTAL: Counter = "npu_agent_evictions_total" {chip, code, outcome}
        "Pods that were evicted, would have been under dry-run, or were held back";
    /// Pods whose eviction is blocked now. `hold` names
    /// [what blocks it](eviction.md#when-a-pod-is-not-evicted). Absent if there are none.
    EVICTIONS_HELD: Gauge = "npu_agent_evictions_held" {chip, code, hold}
        "Pods that must leave a chip, and whose eviction is held back now";
    /// With [`container-recovery`](container-recovery.md): containers that were stopped for a
    /// reset, and wait to be started again.
    CONTAINERS_STOPPED: Gauge = "npu_agent_containers_stopped" {}
        "Containers that were stopped for a reset, and wait to be started again";
    /// With `container-recovery`: 1 while a chip needs a reset and no containers can be stopped for
    /// it.
    CONTAINER_RECOVERY_BLOCKED: Gauge = "npu_agent_container_recovery_blocked" {}
        "1 while a chip needs a reset, and containers cannot be stopped for it";
    /// With `container-recovery`: containers that the agent chose to stop. `outcome` is
    /// `restarted`, `not_stopped`, `taken_over` (by someone else) or `left_stopped`.
    CONTAINER_RECOVERIES_TOTAL: Counter = "npu_agent_container_recoveries_total" {outcome}
        "Containers that were chosen to be stopped for a reset, by what became of them";

    ["agent"]
    /// 1 while the agent is [ready](metrics.md#endpoints) and serves chips. 0 on an
    /// [idle host](settings.md#hosts-without-chips).
    READY: Gauge = "npu_agent_ready" {}
        "1 while the agent is serving chips";
    /// 1 if the host has Ascend devices, whether or not their driver loads.
    ASCEND_PRESENT: Gauge = "npu_agent_ascend_present" {}
        "1 if the host has Ascend devices, whether or not their driver loads";
    /// 1 while the node is [paused for maintenance](../maintenance.md).
    PAUSED: Gauge = "npu_agent_paused" {}
        "1 while the node is paused for maintenance";
    /// 1 while kubelet is watching the agent's list of devices for this resource.
    KUBELET_REGISTERED: Gauge = "npu_agent_kubelet_registered" {resource}
        "1 while kubelet is watching the resource's list";
    /// 1 while kubelet tells the agent which pod has each chip.
    ATTRIBUTION_UP: Gauge = "npu_agent_attribution_up" {}
        "1 while kubelet says which pod holds which chip";
    /// 0 while a [policy](policy.md#mistakes) document is refused because of a mistake, and
    /// otherwise 1.
    POLICY_VALID: Gauge = "npu_agent_policy_valid" {}
        "0 while a policy document is refused";
    /// 0 while the [state file](state.md) cannot be written, and otherwise 1.
    STATE_STORED: Gauge = "npu_agent_state_stored" {}
        "0 while the state cannot be written";
    /// 0 while `status` says that the state file was
    /// [damaged, missing or partly unreadable](state.md#damage) when the agent started, and
    /// otherwise 1.
    STATE_RECOVERED: Gauge = "npu_agent_state_recovered" {}
        "0 if the state was found damaged at start";
    /// Writes sent to the API server.
    API_WRITES_TOTAL: Counter = "npu_agent_api_writes_total" {}
        "Writes sent to the API server";
    /// Requests to the API server that failed.
    API_ERRORS_TOTAL: Counter = "npu_agent_api_errors_total" {}
        "Requests to the API server that failed";

    ["driver"]
    /// 1 while every driver is open.
    DRIVER_OPEN: Gauge = "npu_agent_driver_open" {}
        "1 while every driver is open";
    /// The chip's driver calls that failed or gave an invalid value.
    DRIVER_ERRORS_TOTAL: Counter = "npu_agent_driver_errors_total" {chip, id, call}
        "Driver calls that failed or gave an invalid value";
    /// The time that the driver took, over all chips. `operation` is `health` or a group of
    /// readings. The bounds are 1 ms, 10 ms, 0.1 s, 0.5 s, 2.5 s and 10 s. A call is counted within
    /// 5 polls after it returns, so a call that hangs is not counted.
    DRIVER_CALL_SECONDS: Histogram = "npu_agent_driver_call_seconds" {operation}
        "Time that the driver took over one chip's health, or one group of its readings";
    /// The time since a group of the chip's readings was last taken.
    SAMPLE_AGE_SECONDS: Gauge = "npu_agent_sample_age_seconds" {chip, id, group}
        "Time since a group of readings was last taken";
    /// Times that a new driver process was started to open a driver again.
    PROBE_RESTARTS_TOTAL: Counter = "npu_agent_probe_restarts_total" {}
        "Times the driver was opened afresh";
    /// CPU time used by the current driver process. Only a second backend's process has the label,
    /// as `backend="pci"`.
    PROBE_CPU_SECONDS_TOTAL: Counter = "npu_agent_probe_cpu_seconds_total" {backend}
        "CPU time used by the process that now holds the driver";
    /// Resident memory of the current driver process. Only a second backend's process has the
    /// label.
    PROBE_RESIDENT_MEMORY_BYTES: Gauge = "npu_agent_probe_resident_memory_bytes" {backend}
        "Resident memory of the process that now holds the driver";

    ["host-health"]
    /// 1 while the BMC's alarms can be read.
    BMC_UP: Gauge = "npu_agent_bmc_up" {}
        "1 while the BMC's alarms can be read";
    /// 0 while the BMC has an alarm at a level above `NotHandleFault`, and otherwise 1.
    HOST_HEALTHY: Gauge = "npu_agent_host_healthy" {}
        "0 while an alarm of the BMC is above NotHandleFault";
    /// When an alarm of the BMC was first seen, in Unix time. The 32 worst alarms have a series.
    HOST_ALARM_START_TIME_SECONDS: Gauge = "npu_agent_host_alarm_start_time_seconds"
        {code, part, level, impact}
        "When each of the BMC's alarms was first seen";

    ["degradation"]
    /// The clock that the AI cores are rated for. Group `npu`.
    CHIP_RATED_FREQUENCY_HERTZ: Gauge = "npu_agent_chip_rated_frequency_hertz" {chip, id}
        "The clock that the AI cores are rated for";
    /// 1 for each cause that keeps a loaded chip below its rated clock, and otherwise absent.
    /// `cause` is `heat`, `current`, `board-power`, `supply-noise`, `power-cap`, `load-management`,
    /// `idle` or `other`. Group `npu`.
    CHIP_THROTTLED: Gauge = "npu_agent_chip_throttled" {chip, id, cause}
        "1 for each cause that holds a loaded chip below its rated clock";
    /// Pages of memory that were retired after multi-bit errors. Group `hbm` or `ddr`.
    CHIP_RETIRED_PAGES: Gauge = "npu_agent_chip_retired_pages" {chip, id}
        "Pages of memory retired after multi-bit errors";
    /// Addresses of memory errors that the chip has stored, at most 64 of each `kind`: `single-bit`
    /// or `multi-bit`. Group `hbm` or `ddr`.
    CHIP_ECC_RECORDS: Gauge = "npu_agent_chip_ecc_records" {chip, id, kind}
        "Addresses of memory errors that the chip has stored, at most 64 of a kind";
    /// 1 while every HCCS link (a fast link to another chip) is up with all its lanes. Group
    /// `hccs`.
    CHIP_HCCS_HEALTHY: Gauge = "npu_agent_chip_hccs_healthy" {chip, id}
        "1 while every HCCS link is up with all its lanes";
    /// The lanes of the narrowest HCCS link. 4 is normal. Group `hccs`.
    CHIP_HCCS_LANES: Gauge = "npu_agent_chip_hccs_lanes" {chip, id}
        "Lanes of the narrowest HCCS link; 4 is normal";
    /// Errors, summed over the HCCS links. `kind` is `crc` or `retry`. Group `hccs`.
    CHIP_HCCS_ERRORS_TOTAL: Counter = "npu_agent_chip_hccs_errors_total" {chip, id, kind}
        "Errors on all HCCS links";
    /// Codewords with errors on a network port. `result` is `corrected` or `uncorrected`, and a 950
    /// counts the corrected ones in bits. `port` is `roce`, or a 950's die and port, such as `1/8`.
    /// Group `network`.
    CHIP_FEC_ERRORS_TOTAL: Counter = "npu_agent_chip_fec_errors_total" {chip, id, port, result}
        "Codewords with errors on a port; a 950 counts the corrected ones in bits";
    /// Times that the chip's RoCE network port has gone down. Group `network`.
    CHIP_LINK_DOWNS_TOTAL: Counter = "npu_agent_chip_link_downs_total" {chip, id}
        "Times that the RoCE port has gone down";
    /// Ports that have an optical module or a cable. Group `optical`.
    CHIP_OPTICAL_MODULES: Gauge = "npu_agent_chip_optical_modules" {chip, id}
        "Ports that have an optical module or a cable";
    /// How far the worst lane's light is inside its module's own warning limits. Negative outside
    /// them, and absent if the module has none. `direction` is `sent` or `received`. Group
    /// `optical`.
    CHIP_OPTICAL_MARGIN_DECIBELS: Gauge = "npu_agent_chip_optical_margin_decibels"
        {chip, id, direction}
        "How far the worst lane's light is inside its module's own limits; negative outside";
    /// The worst optical lane's ratio of signal to noise. Group `optical`.
    CHIP_OPTICAL_SNR_DECIBELS: Gauge = "npu_agent_chip_optical_snr_decibels" {chip, id}
        "The worst optical lane's ratio of signal to noise";

    ["pcie"]
    /// The speed of each lane of the link.
    CHIP_PCIE_TRANSFERS_PER_SECOND: Gauge = "npu_agent_chip_pcie_transfers_per_second" {chip, id}
        "Speed of each lane of the link";
    /// The highest speed that the device supports.
    CHIP_PCIE_MAX_TRANSFERS_PER_SECOND: Gauge = "npu_agent_chip_pcie_max_transfers_per_second"
        {chip, id}
        "The highest speed that the device supports";
    /// The highest speed that an Ascend chip's slot supports.
    CHIP_PCIE_SLOT_MAX_TRANSFERS_PER_SECOND: Gauge = "npu_agent_chip_pcie_slot_max_transfers_per_second"
        {chip, id}
        "The highest speed that the slot supports";
    /// The width of the link, in lanes.
    CHIP_PCIE_LANES: Gauge = "npu_agent_chip_pcie_lanes" {chip, id}
        "Width of the link";
    /// The greatest width that the device supports.
    CHIP_PCIE_MAX_LANES: Gauge = "npu_agent_chip_pcie_max_lanes" {chip, id}
        "The greatest width that the device supports";
    /// The greatest width that an Ascend chip's slot supports.
    CHIP_PCIE_SLOT_MAX_LANES: Gauge = "npu_agent_chip_pcie_slot_max_lanes" {chip, id}
        "The greatest width that the slot supports";
    /// Errors that the kernel has counted (AER) since it found the device. `severity` is
    /// `correctable`, `nonfatal` or `fatal`.
    CHIP_PCIE_ERRORS_TOTAL: Counter = "npu_agent_chip_pcie_errors_total" {chip, id, severity}
        "AER errors since the kernel found the device";
    /// Errors that an Ascend chip has counted on its link. `kind` is `lcrc`, `retry` or, on a 950,
    /// `receive`.
    CHIP_PCIE_LINK_ERRORS_TOTAL: Counter = "npu_agent_chip_pcie_link_errors_total" {chip, id, kind}
        "Errors that the chip has counted on its PCIe link";

    ["pci-devices"]
    /// Always 1. The labels say what the device is, and which container has it.
    CHIP_INFO: Gauge = "npu_agent_chip_info"
        {chip, id, resource, model, pci_address, namespace, pod_name, container_name}
        "What a device is, and who has it";
    /// The temperature of the hottest sensor.
    CHIP_TEMPERATURE_CELSIUS: Gauge = "npu_agent_chip_temperature_celsius" {chip, id}
        "Temperature of the hottest sensor";
    /// The power that the device draws.
    CHIP_POWER_WATTS: Gauge = "npu_agent_chip_power_watts" {chip, id}
        "Power drawn";
    /// The voltage of the core's supply.
    CHIP_VOLTAGE_VOLTS: Gauge = "npu_agent_chip_voltage_volts" {chip, id}
        "Voltage of the core's supply";
    /// 1 while the device has a kernel driver.
    CHIP_DRIVER_BOUND: Gauge = "npu_agent_chip_driver_bound" {chip, id}
        "1 while the device has a kernel driver";
}
