//! The plain data that every part of npu-agent shares. Nothing here does I/O or reads a clock.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod acceptance;
mod advice;
mod alarm;
mod card;
mod codes;
mod command;
mod condition;
mod container_view;
mod containers;
mod degradation;
mod degradation_limits;
mod duration_text;
mod eviction;
mod excerpt;
mod fault_count;
mod fault_table;
mod host_link;
mod ids;
mod input;
mod intervals;
mod inventory;
mod label;
mod latency;
mod lease;
mod level;
mod metric_groups;
mod mode;
mod observation;
mod obstacle;
mod partition_command;
mod pause;
mod permit;
mod pod;
mod policy;
mod policy_values;
mod printable;
mod program;
mod readiness;
mod readings;
mod reason;
mod reason_kind;
mod recovery;
mod reset;
mod snapshot;
mod spelling;
mod time;
mod timing;
mod transition;
mod units;
mod value;

pub use acceptance::{ProgramEnd, TestHistory, TestOrder, TestOutcome, TestReport, TestResult};
pub use advice::{Advice, Remedy, Situation, advise, advise_on_alarm, advise_on_fault};
pub use alarm::{Alarm, AlarmPolicy, Origin, Origins, Source};
pub use card::{CardChange, die_id};
pub use codes::{
    BOOT_FINISHED, BOTH_NETWORK_PORTS_DOWN, CHIP_LOST, FABRIC_CUT_OFF, FABRIC_PORT_DOWN,
    FABRIC_REROUTED, JOB_HUNG, LINK_DOWN, NETWORK_CODES, NO_CODE, ONE_NETWORK_PORT_DOWN,
    counts_as_repeat,
};
pub use command::{
    Action, CommandError, CommandOutcome, MAX_NOTE_CHARACTERS, ReleaseEffect, is_called,
};
pub use condition::{Activity, ChipCondition, ReportedHealth, StorageStatus};
pub use container_view::{
    ContainerEvent, ContainerOutcome, ContainersView, FinishedContainer, TrackedContainer,
};
pub use containers::{
    ContainerAction, ContainerKey, ContainerListing, ContainerOrder, ContainerOrders,
    ContainerReport, HostContainer, OrderOutcome, RestartPolicy, RuntimeKind, StopObstacle,
    TaskStreams,
};
pub use degradation::Degradation;
pub use degradation_limits::{
    DegradationLimits, ErrorLimit, FlapLimits, OpticalLimits, ThrottleLimits, WearLimits,
};
pub use duration_text::parse_duration;
pub use eviction::{
    Confirmation, EVICT_ANNOTATION, Eviction, EvictionAnswer, EvictionAttempt, EvictionOutcome,
    EvictionState, EvictionView, EvictionViews, Hold, Spared,
};
pub use excerpt::{abridged, excerpt};
pub use fault_count::FaultCount;
pub use host_link::{HostLink, HostLinks};
pub use ids::{KubeletId, ShareId, VnpuId};
pub use input::{IdMapping, IdMappings, Input, OperatorEdit, PodFacts};
pub use intervals::Intervals;
pub use inventory::{DriverState, InventoryChange, ReopenReason};
pub use label::{Labels, Taint, check_label};
pub use latency::{Latencies, Latency};
pub use lease::{
    Extent, Lease, LeaseError, LeaseItem, LeaseRefusal, LeasedDevice, Leases, Owner, PodEnd,
};
pub use level::{Impact, Level};
pub use metric_groups::{MetricGroup, Rate, Rates};
pub use mode::{
    BackendCapabilities, CORE_RESOURCE, DRA_DRIVER, Mode, SOFT_SHARES, splittable_cores,
};
pub use npu_hal::BackendKind;
pub use observation::{Discovery, Observation};
pub use obstacle::{Obstacle, ObstacleKind};
pub use partition_command::{NUMBER_TAKEN, PartitionCommand};
pub use pause::{PAUSED_LABEL, Pause, PauseSource};
pub use permit::{Permit, PermitNeed, PermitRefusal, SlotSet};
pub use pod::{
    ContainerRef, PREDICATE_TIME, Pod, PodListing, PodName, Pods, REAL_CHIPS, ResourceRequest, pods,
};
pub use policy::{Check, DurationRule, FrequencyRule, HangRule, Policy, RepeatRule};
pub use policy_values::{FreeHours, Threshold, WindowHours};
pub use printable::{printable, printable_lines};
pub use program::Program;
pub use readiness::{CHIPS_HEALTHY, GateCondition, WantedCondition, WantedConditions};
pub use readings::{ChipReadings, Fresh, Readings};
pub use reason::{Cause, EndCondition, Properties, Reason, Rule, sort_worst_first};
pub use recovery::{ContainerRecovery, EvictPods, Recovery, ResetWhenBusy};
pub use reset::{
    ActiveReset, ResetBlocker, ResetBlockers, ResetCommand, ResetCounts, ResetOutcome, ResetReport,
};
pub use snapshot::{AlarmView, AlarmViews, ChipView, DriverView, PartitionView, Snapshot, Verdict};
pub use spelling::{did_you_mean, misspelt};
pub use time::{HOUR, Moment, Timestamp, Uptime, format_duration};
pub use timing::Timing;
pub use transition::{LiftedBy, Transition};
pub use units::Unit;
pub use value::{Value, one_of, parse_choice};
