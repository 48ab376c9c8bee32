//! What the agent decides and how it fares, under `npu_agent_`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use npu_hal::{EccCounter, Memory, Quantity};

use super::page::Page;
use npu_agent_model::{Cause, ChipView, Moment, PodName, Snapshot, pods};
use npu_agent_model::{ChipReadings, Fresh};
use npu_agent_engine::{ProblemKind, NodeReader};

/// The worst ones. This bounds the series that a storm of faults can make.
const MAX_REASONS: usize = 8;

pub fn node(page: &mut Page, snapshot: &Snapshot, reader: &NodeReader) {
    let serving = reader.not_ready().is_empty() && !snapshot.idle();
    for (name, help, holds) in [
        ("npu_agent_ready", "1 while the agent is serving chips", serving),
        ("npu_agent_driver_open", "1 while every driver is open", snapshot.drivers_open()),
        (
            "npu_agent_attribution_up",
            "1 while kubelet says which pod holds which chip",
            snapshot.no_attribution.is_none(),
        ),
        (
            "npu_agent_policy_valid",
            "0 while a policy document is refused",
            reader.all_well(ProblemKind::Policy),
        ),
        (
            "npu_agent_state_stored",
            "0 while the state cannot be written",
            reader.all_well(ProblemKind::Store),
        ),
        (
            "npu_agent_state_recovered",
            "0 if the state was found damaged at start",
            reader.all_well(ProblemKind::LostState),
        ),
    ] {
        page.gauge(name, help, &[], holds.into());
    }
    for (resource, state) in reader.registrations.borrow().iter() {
        let help = "1 while kubelet is watching the resource's list";
        page.gauge(
            "npu_agent_kubelet_registered",
            help,
            &[("resource", resource)],
            state.is_ok().into(),
        );
    }
    let mut count = |name, help, counter: &AtomicU64| {
        page.counter(name, help, &[], counter.load(Ordering::Relaxed) as f64);
    };
    count(
        "npu_agent_probe_restarts_total",
        "Times the driver was opened afresh",
        &reader.counters.probe_restarts,
    );
    count(
        "npu_agent_api_writes_total",
        "Writes sent to the API server",
        &reader.counters.api_writes,
    );
    count(
        "npu_agent_api_errors_total",
        "Requests to the API server that failed",
        &reader.counters.api_errors,
    );
    count(
        "npu_agent_split_placements_total",
        "Allocations that span more wiring groups than their size needs",
        &reader.counters.split_placements,
    );
}

pub fn chip(
    page: &mut Page,
    chip: &ChipView,
    readings: Option<&ChipReadings>,
    fresh: &Fresh,
    now: Moment,
) {
    let physical = chip.device.physical.to_string();
    let (name, id) = (("chip", chip.device.id.0.as_str()), ("id", physical.as_str()));
    page.gauge(
        "npu_agent_chip_offered",
        "1 while new work may land on the chip",
        &[name, id],
        chip.offered().into(),
    );
    page.gauge(
        "npu_agent_chip_must_leave",
        "1 while running work must leave the chip",
        &[name, id],
        chip.must_leave().into(),
    );
    page.gauge(
        "npu_agent_chip_network_healthy",
        "0 while a network fault is above NotHandleFault",
        &[name, id],
        chip.network_healthy().into(),
    );
    let resets = chip.resets;
    for (outcome, count) in [
        ("succeeded", resets.succeeded),
        ("failed", resets.failed),
        ("called_off", resets.called_off),
    ] {
        page.counter(
            "npu_agent_chip_resets_total",
            "Resets made to repair the chip",
            &[name, id, ("outcome", outcome)],
            count as f64,
        );
    }
    reasons(page, chip, [name, id]);
    for (counter, bits) in [(EccCounter::SingleBit, "single"), (EccCounter::DoubleBit, "multiple")]
    {
        if let Some(count) = fresh.get(Quantity::Ecc(Memory::Ddr, counter)) {
            let labels = [name, id, ("bits", bits)];
            page.counter(
                "npu_agent_chip_ddr_ecc_errors_total",
                "DDR errors since boot",
                &labels,
                count,
            );
        }
    }
    let Some(readings) = readings else { return };
    for (group, (taken, _)) in &readings.samples {
        let help = "Time since a group of readings was last taken";
        let labels = [name, id, ("group", group.name())];
        page.gauge("npu_agent_sample_age_seconds", help, &labels, now.since(*taken).as_secs_f64());
    }
    for (call, count) in &readings.errors {
        let help = "Driver calls that failed or gave an invalid value";
        page.counter(
            "npu_agent_driver_errors_total",
            help,
            &[name, id, ("call", call)],
            *count as f64,
        );
    }
}

fn reasons(page: &mut Page, chip: &ChipView, [name, id]: [(&str, &str); 2]) {
    let mut pods = pods(&chip.holders);
    pods.extend(pods.is_empty().then(PodName::default));
    let mut seen = BTreeSet::new();
    let distinct =
        chip.reasons.iter().filter(|it| seen.insert((it.cause.kind(), it.cause.coded())));
    for reason in distinct.take(MAX_REASONS) {
        let (code, level) =
            reason.cause.coded().map(|(code, it)| (code, it.name())).unwrap_or_default();
        // The other causes name PIDs and errors, which would make series without end.
        let steady = matches!(reason.cause, Cause::Fault { .. } | Cause::Escalation { .. });
        let meaning = if steady { reason.cause.to_string() } else { String::new() };
        let labels = [
            name,
            id,
            ("kind", reason.cause.kind()),
            ("impact", reason.impact.name()),
            ("code", &code),
            ("level", level),
            ("meaning", &meaning),
        ];
        let began = reason.since.unix_ms as f64 / 1000.0;
        for pod in &pods {
            let names = [("namespace", &*pod.namespace), ("pod_name", &pod.name)];
            page.gauge(
                "npu_agent_chip_reason_start_time_seconds",
                "When each of a chip's reasons began",
                &[&labels[..], &names].concat(),
                began,
            );
        }
    }
}
