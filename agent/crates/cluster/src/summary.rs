//! The node annotation in which the agent says what `fleet` cannot learn from other objects.
//!
//! Every write of a Node goes to every scheduler and controller. So the summary holds times rather
//! than ages, says nothing about a fit chip beyond the counts, and leaves harmless faults out.

use std::collections::BTreeMap;

use npu_agent_mindcluster::device_info;
use npu_agent_model::{
    self as model, Cause, ChipView, DriverState, Impact, Level, Mode, Pods, Snapshot, Verdict,
    abridged, pods, printable,
};
use serde::{Deserialize, Serialize};

pub const ANNOTATION: &str = "npu-agent.io/summary";
/// Keys can be added without raising this.
const VERSION: u32 = 1;
const MAX_BYTES: usize = 4096;
pub(crate) const MAX_PODS_PER_CHIP: usize = 4;
/// Far more than any node has. A larger count is not believed.
const MAX_CHIPS: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Summary {
    pub version: u32,
    /// The agent keeps the device-info ConfigMap up to date.
    pub mindcluster: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// Why a driver cannot be opened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_error: Option<String>,
    pub resources: Vec<Resource>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faulty: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub separated: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub network_unhealthy: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<Reason>,
    /// By chip, and only for chips that have a reason.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pods: BTreeMap<String, Vec<String>>,
    /// Details were dropped to keep to the size limit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
}

/// The chips of one whole-chip resource, however they are given out. It is part of `fleet --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resource {
    pub name: String,
    pub model: String,
    pub chips: usize,
    pub fit: usize,
    /// Fit chips that are not split, and of which no pod has any part. `None` if that is not known.
    pub free: Option<usize>,
    /// Kubelet has one id for each chip, so its count can be compared with these.
    pub whole: bool,
}

/// One reason, with all the chips that have had it since the same second. It is part of
/// `fleet --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reason {
    pub chips: Vec<String>,
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<String>,
    pub meaning: String,
    /// Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<u64>,
}

/// Whether a node with these annotations has an agent that does not write the device-info ConfigMap.
/// Any that exists was then left by an earlier program.
pub fn has_outdated_device_info(annotations: &BTreeMap<String, String>) -> bool {
    let summary = annotations.get(ANNOTATION).and_then(|text| Summary::read(text));
    summary.is_some_and(|summary| !summary.mindcluster)
}

impl Summary {
    pub fn of(snapshot: &Snapshot, pods: &Pods, mindcluster: bool) -> Self {
        let ids_where = |condition: fn(&ChipView) -> bool| {
            let chips = snapshot.chips.iter().filter(|chip| condition(chip));
            chips.map(|chip| chip.device.id.to_string()).collect()
        };
        let mut summary = Self {
            version: VERSION,
            mindcluster,
            driver: snapshot.driver_version.as_deref().map(short_text),
            driver_error: driver_error(snapshot),
            resources: resources(snapshot, pods),
            faulty: ids_where(ChipView::must_leave),
            separated: ids_where(is_separated),
            held: ids_where(|chip| chip.verdict() == Verdict::Withheld),
            network_unhealthy: ids_where(|chip| !chip.network_healthy()),
            ..Self::default()
        };
        for chip in &snapshot.chips {
            summary.add_details(chip, pods);
        }
        summary
    }

    fn add_details(&mut self, chip: &ChipView, known_pods: &Pods) {
        let id = chip.device.id.to_string();
        if !chip.reasons.iter().any(is_published) {
            return;
        }
        for reason in chip.reasons.iter().filter(|reason| is_published(reason)) {
            let (code, level) = reason.cause.coded().unzip();
            let reason = Reason {
                chips: Vec::new(),
                kind: reason.cause.kind().to_owned(),
                code,
                level: level.map(|level| level.to_string()),
                meaning: short_text(&reason.cause.to_string()),
                since: Some(reason.since.unix_ms / 1000),
            };
            self.add_reason(&id, reason);
        }
        let mut holders = pods(&chip.holders);
        holders.retain(|name| known_pods.get(name).is_none_or(|pod| !pod.finished));
        holders.truncate(MAX_PODS_PER_CHIP);
        if !holders.is_empty() {
            self.pods.insert(id, holders.iter().map(ToString::to_string).collect());
        }
    }

    /// Gives `chip` the reason, whose own list of chips is ignored.
    pub fn add_reason(&mut self, chip: &str, reason: Reason) {
        match self.reasons.iter_mut().find(|known| known.is_like(&reason)) {
            Some(known) if known.chips.iter().any(|known| known == chip) => {}
            Some(known) => known.chips.push(chip.to_owned()),
            None => self.reasons.push(Reason { chips: vec![chip.to_owned()], ..reason }),
        }
    }

    /// The annotation's value, with details dropped until it fits.
    pub fn annotation(mut self) -> String {
        loop {
            let text = serde_json::to_string(&self).unwrap_or_default();
            if text.len() <= MAX_BYTES || !self.shrink() {
                return text;
            }
            self.truncated = true;
        }
    }

    /// Drops some of the least useful details. Returns whether there were any.
    fn shrink(&mut self) -> bool {
        const REASONS_BEFORE_PODS: usize = 8;
        if self.pods.values().any(|pods| pods.len() > 1) {
            for pods in self.pods.values_mut() {
                pods.truncate(1);
            }
            return true;
        }
        if self.reasons.len() <= REASONS_BEFORE_PODS && !self.pods.is_empty() {
            self.pods.clear();
            return true;
        }
        drop_last_quarter(&mut self.reasons)
            || drop_last_quarter(&mut self.network_unhealthy)
            || drop_last_quarter(&mut self.held)
            || drop_last_quarter(&mut self.separated)
            || drop_last_quarter(&mut self.faulty)
            || drop_last_quarter(&mut self.resources)
    }

    /// Anyone who can edit the node can write the annotation, so its counts are made to agree.
    pub fn read(annotation: &str) -> Option<Self> {
        if annotation.len() > MAX_BYTES {
            return None;
        }
        let mut summary: Self = serde_json::from_str(annotation).ok()?;
        for resource in &mut summary.resources {
            resource.chips = resource.chips.min(MAX_CHIPS);
            resource.limit_fit(resource.chips);
        }
        (summary.version == VERSION).then_some(summary)
    }
}

impl Resource {
    pub(crate) fn limit_fit(&mut self, limit: usize) {
        self.fit = self.fit.min(limit);
        self.free = self.free.map(|free| free.min(self.fit));
    }
}

impl Reason {
    fn is_like(&self, other: &Self) -> bool {
        (&self.kind, &self.code, &self.level, &self.meaning, self.since)
            == (&other.kind, &other.code, &other.level, &other.meaning, other.since)
    }

    pub(crate) fn known_level(&self) -> Option<Level> {
        Level::ALL.iter().copied().find(|level| self.level.as_deref() == Some(level.name()))
    }
}

/// Returns whether there was anything to drop.
fn drop_last_quarter<T>(items: &mut Vec<T>) -> bool {
    let had_items = !items.is_empty();
    items.truncate(items.len() * 3 / 4);
    had_items
}

fn short_text(text: &str) -> String {
    printable(&abridged(text))
}

fn driver_error(snapshot: &Snapshot) -> Option<String> {
    snapshot.drivers.iter().find_map(|(driver, view)| match &view.state {
        DriverState::Unavailable(why) => Some(short_text(&snapshot.about(*driver, why))),
        _ => None,
    })
}

fn is_published(reason: &model::Reason) -> bool {
    reason.impact > Impact::Report
        || reason.cause.breaks_network()
        || matches!(reason.cause, Cause::Unrepaired { .. })
}

fn is_separated(chip: &ChipView) -> bool {
    let separates = |reason: &model::Reason| {
        matches!(reason.cause, Cause::Escalation { level: Level::ManuallySeparate, .. })
    };
    chip.reasons.iter().any(separates)
}

fn resources(snapshot: &Snapshot, pods: &Pods) -> Vec<Resource> {
    let in_use = device_info::in_use(snapshot, pods);
    let is_free =
        |chip: &&ChipView| chip.offered() && !chip.is_split() && !in_use.contains(&chip.device.id);
    let is_whole =
        |chip: &ChipView| snapshot.mode.of(&chip.device) == Mode::Chips && !chip.is_split();
    let groups = snapshot.chips.chunk_by(|one, next| one.device.resource == next.device.resource);
    let resources = groups.map(|chips| Resource {
        name: chips[0].device.resource.clone(),
        model: short_text(&chips[0].device.identity.name),
        chips: chips.len(),
        fit: chips.iter().filter(|chip| chip.offered()).count(),
        free: Some(chips.iter().filter(is_free).count()),
        whole: chips.iter().all(is_whole),
    });
    resources.collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use npu_agent_model::{ContainerRef, EndCondition};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn cordoned_chip(number: usize, note: &str, pod_name: &str) -> ChipView {
        let device = json!({
            "id": format!("npu-{number}"), "resource": "huawei.com/npu", "physical": number,
        });
        let holder = |index| ContainerRef {
            namespace: "default".to_owned(),
            pod: format!("{pod_name}{index}"),
            container: "main".to_owned(),
        };
        let cordon = model::Reason {
            cause: Cause::Cordon { note: Some(format!("{number}{note}")) },
            impact: Impact::Withhold,
            since: Default::default(),
            end_condition: EndCondition::OPERATOR,
        };
        ChipView {
            device: Arc::new(serde_json::from_value(device).unwrap()),
            reasons: vec![cordon],
            holders: (0..6).map(holder).collect(),
            ..ChipView::default()
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_summary_of_any_size_can_be_read_and_keeps_its_counts(
            count in prop_oneof![1..17_usize, 17..600_usize],
            note in "[a\"风\n]{0,300}",
            pod_name in "[a-z]{1,250}",
        ) {
            let chips = (0..count).map(|number| cordoned_chip(number, &note, &pod_name)).collect();
            let snapshot = Snapshot { chips, ..Snapshot::default() };
            let whole = Summary::of(&snapshot, &Pods::default(), true);
            let read = Summary::read(&whole.clone().annotation()).unwrap();
            prop_assert_eq!(&read.resources, &whole.resources);
            prop_assert_eq!(read.truncated, read != whole);
            prop_assert!(count > 16 || (read.held == whole.held && !read.reasons.is_empty()));
        }
    }
}
