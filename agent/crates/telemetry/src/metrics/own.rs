//! The agent's decisions and its own condition. The names begin with `npu_agent_`.
//!
//! A new metric is a row in `series/list.rs`, and one call of its `add` in [`node`] or [`chip`].
//! Label values must come from a small set, since each new value makes a new series.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use npu_agent_engine::{ProblemKind, Registration};
use npu_agent_model::{PodName, TestOutcome, pods};
use npu_hal::{EccCounter, Memory, Quantity};

use super::families::Families;
use super::scrape::{Scrape, ScrapedChip};
use super::series;

/// Only this many of a chip's reasons have series, worst first, so that a storm of faults cannot
/// make series without limit.
const MAX_REASONS: usize = 8;

pub fn node(families: &mut Families, scrape: &Scrape) {
    let snapshot = &scrape.snapshot;
    let conditions = [
        (series::READY, scrape.ready && !snapshot.idle()),
        (series::DRIVER_OPEN, snapshot.drivers_open()),
        (series::PAUSED, snapshot.pause.is_some()),
        (series::ATTRIBUTION_UP, snapshot.no_attribution.is_none()),
        (series::POLICY_VALID, !scrape.has_problem(ProblemKind::Policy)),
        (series::STATE_STORED, !scrape.has_problem(ProblemKind::Store)),
        (series::STATE_RECOVERED, !scrape.has_problem(ProblemKind::LostState)),
    ];
    for (gauge, is_true) in conditions {
        gauge.add(families, &[], is_true.into());
    }

    for (resource, registration) in &scrape.registrations {
        series::KUBELET_REGISTERED.add(
            families,
            &[("resource", resource)],
            (*registration == Registration::Registered).into(),
        );
    }

    let counters = &scrape.counters;
    let counts = [
        (series::PROBE_RESTARTS_TOTAL, &counters.probe_restarts),
        (series::API_WRITES_TOTAL, &counters.api_writes),
        (series::API_ERRORS_TOTAL, &counters.api_errors),
        (series::SPLIT_PLACEMENTS_TOTAL, &counters.split_placements),
    ];
    for (counter, count) in counts {
        counter.add(families, &[], count.load(Ordering::Relaxed) as f64);
    }
}

/// Called for each chip, unless the agent runs as the vendor's exporter.
pub fn chip(families: &mut Families, scrape: &Scrape, chip: &ScrapedChip) {
    series::CHIP_OFFERED.add(families, &chip.labels(&[]), chip.view.offered().into());
    series::CHIP_MUST_LEAVE.add(families, &chip.labels(&[]), chip.view.must_leave().into());
    series::CHIP_NETWORK_HEALTHY.add(
        families,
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
        series::CHIP_RESETS_TOTAL.add(
            families,
            &chip.labels(&[("outcome", outcome)]),
            count as f64,
        );
    }
}

fn tests(families: &mut Families, chip: &ScrapedChip) {
    let Some(tests) = &chip.view.tests else { return };
    for (outcome, count) in TestOutcome::ALL.into_iter().zip(tests.counts) {
        series::CHIP_TESTS_TOTAL.add(
            families,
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
            series::CHIP_REASON_START_TIME_SECONDS.add(
                families,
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
            series::CHIP_DDR_ECC_ERRORS_TOTAL.add(families, &chip.labels(&[("bits", bits)]), count);
        }
    }
}

/// How well the chip can be read.
fn sampling(families: &mut Families, scrape: &Scrape, chip: &ScrapedChip) {
    let Some(readings) = scrape.readings.of(&chip.view.device.id) else { return };
    for (group, (taken, _)) in &readings.samples {
        series::SAMPLE_AGE_SECONDS.add(
            families,
            &chip.labels(&[("group", group.name())]),
            scrape.now.since(*taken).as_secs_f64(),
        );
    }
    for (call, count) in &readings.errors {
        series::DRIVER_ERRORS_TOTAL.add(families, &chip.labels(&[("call", call)]), *count as f64);
    }
}
