//! The agent's decisions and its own condition. The names begin with `npu_agent_`.
//!
//! A new metric is one call of `families.gauge` or `families.counter` in [`node`] or [`chip`].
//! Label values must come from a small set, since each new value makes a new series.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use npu_agent_engine::{ProblemKind, Registration};
use npu_agent_model::{PodName, TestOutcome, pods};
use npu_hal::{EccCounter, Memory, Quantity};

use super::families::Families;
use super::scrape::{Scrape, ScrapedChip};

/// Only this many of a chip's reasons have series, worst first, so that a storm of faults cannot
/// make series without limit.
const MAX_REASONS: usize = 8;

pub fn node(families: &mut Families, scrape: &Scrape) {
    let snapshot = &scrape.snapshot;
    let conditions = [
        ("npu_agent_ready", "1 while the agent is serving chips", scrape.ready && !snapshot.idle()),
        ("npu_agent_driver_open", "1 while every driver is open", snapshot.drivers_open()),
        (
            "npu_agent_paused",
            "1 while the node is paused for maintenance",
            snapshot.pause.is_some(),
        ),
        (
            "npu_agent_attribution_up",
            "1 while kubelet says which pod holds which chip",
            snapshot.no_attribution.is_none(),
        ),
        (
            "npu_agent_policy_valid",
            "0 while a policy document is refused",
            !scrape.has_problem(ProblemKind::Policy),
        ),
        (
            "npu_agent_state_stored",
            "0 while the state cannot be written",
            !scrape.has_problem(ProblemKind::Store),
        ),
        (
            "npu_agent_state_recovered",
            "0 if the state was found damaged at start",
            !scrape.has_problem(ProblemKind::LostState),
        ),
    ];
    for (name, help, is_true) in conditions {
        families.gauge(name, help, &[], is_true.into());
    }

    for (resource, registration) in &scrape.registrations {
        families.gauge(
            "npu_agent_kubelet_registered",
            "1 while kubelet is watching the resource's list",
            &[("resource", resource)],
            (*registration == Registration::Registered).into(),
        );
    }

    let counters = &scrape.counters;
    let counts = [
        (
            "npu_agent_probe_restarts_total",
            "Times the driver was opened afresh",
            &counters.probe_restarts,
        ),
        ("npu_agent_api_writes_total", "Writes sent to the API server", &counters.api_writes),
        (
            "npu_agent_api_errors_total",
            "Requests to the API server that failed",
            &counters.api_errors,
        ),
        (
            "npu_agent_split_placements_total",
            "Allocations that span more wiring groups than their size needs",
            &counters.split_placements,
        ),
    ];
    for (name, help, count) in counts {
        families.counter(name, help, &[], count.load(Ordering::Relaxed) as f64);
    }
}

/// Called for each chip, unless the agent runs as the vendor's exporter.
pub fn chip(families: &mut Families, scrape: &Scrape, chip: &ScrapedChip) {
    families.gauge(
        "npu_agent_chip_offered",
        "1 while new work may land on the chip",
        &chip.labels(&[]),
        chip.view.offered().into(),
    );
    families.gauge(
        "npu_agent_chip_must_leave",
        "1 while running work must leave the chip",
        &chip.labels(&[]),
        chip.view.must_leave().into(),
    );
    families.gauge(
        "npu_agent_chip_network_healthy",
        "0 while a network fault is above NotHandleFault",
        &chip.labels(&[]),
        chip.view.network_healthy().into(),
    );
    resets(families, chip);
    tests(families, chip);
    reasons(families, chip);
    ddr_errors(families, chip);
    sampling(families, scrape, chip);
}

fn resets(families: &mut Families, chip: &ScrapedChip) {
    let resets = chip.view.resets;
    for (outcome, count) in [
        ("succeeded", resets.succeeded),
        ("failed", resets.failed),
        ("called_off", resets.called_off),
    ] {
        families.counter(
            "npu_agent_chip_resets_total",
            "Resets made to repair the chip",
            &chip.labels(&[("outcome", outcome)]),
            count as f64,
        );
    }
}

fn tests(families: &mut Families, chip: &ScrapedChip) {
    let Some(tests) = &chip.view.tests else { return };
    for (outcome, count) in TestOutcome::ALL.into_iter().zip(tests.counts) {
        families.counter(
            "npu_agent_chip_tests_total",
            "Acceptance tests of the chip",
            &chip.labels(&[("outcome", outcome.name())]),
            count as f64,
        );
    }
}

/// One series for each reason and pod. A chip without a pod has empty pod labels.
fn reasons(families: &mut Families, chip: &ScrapedChip) {
    let mut pods = pods(&chip.view.holders);
    if pods.is_empty() {
        pods.push(PodName::default());
    }
    let mut seen = BTreeSet::new();
    let all = chip.view.reasons.iter();
    let distinct = all.filter(|reason| seen.insert((reason.cause.kind(), reason.cause.coded())));
    for reason in distinct.take(MAX_REASONS) {
        let properties = reason.cause.properties();
        let (code, level) = match reason.cause.coded() {
            Some((code, level)) => (code, level.name()),
            None => (String::new(), ""),
        };
        let meaning = if properties.published { reason.cause.to_string() } else { String::new() };
        for pod in &pods {
            families.gauge(
                "npu_agent_chip_reason_start_time_seconds",
                "When each of a chip's reasons began",
                &chip.labels(&[
                    ("kind", properties.kind),
                    ("impact", reason.impact.name()),
                    ("code", &code),
                    ("level", level),
                    ("meaning", &meaning),
                    ("namespace", &pod.namespace),
                    ("pod_name", &pod.name),
                ]),
                reason.since.unix_ms as f64 / 1000.0,
            );
        }
    }
}

fn ddr_errors(families: &mut Families, chip: &ScrapedChip) {
    let counters = [(EccCounter::SingleBit, "single"), (EccCounter::DoubleBit, "multiple")];
    for (counter, bits) in counters {
        if let Some(count) = chip.fresh.get(Quantity::Ecc(Memory::Ddr, counter)) {
            families.counter(
                "npu_agent_chip_ddr_ecc_errors_total",
                "DDR errors since boot",
                &chip.labels(&[("bits", bits)]),
                count,
            );
        }
    }
}

/// How well the chip can be read.
fn sampling(families: &mut Families, scrape: &Scrape, chip: &ScrapedChip) {
    let Some(readings) = scrape.readings.of(&chip.view.device.id) else { return };
    for (group, (taken, _)) in &readings.samples {
        families.gauge(
            "npu_agent_sample_age_seconds",
            "Time since a group of readings was last taken",
            &chip.labels(&[("group", group.name())]),
            scrape.now.since(*taken).as_secs_f64(),
        );
    }
    for (call, count) in &readings.errors {
        families.counter(
            "npu_agent_driver_errors_total",
            "Driver calls that failed or gave an invalid value",
            &chip.labels(&[("call", call)]),
            *count as f64,
        );
    }
}
