//! Fills in the catalogue's series, with the labels of the vendor's NPU Exporter.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use npu_hal::{Detail, Process, Quantity};

use super::catalogue::{CATALOGUE, Row, Source, has_own_name};
use super::page::{LabelText, Labels, Page};
use super::partitions;
use npu_agent_model::{ReportedHealth, Cause, ChipView, ContainerRef, Impact, Rate, Rates, Snapshot, EndCondition};
use npu_agent_model::Fresh;

const MAX_ERROR_CODES: usize = 10;
const MAX_PROCESSES: usize = 64;
/// The vendor's word in place of the names of several containers.
const SEVERAL: &str = "not_displayed_for_multi_pod";
const STATISTICS: [&str; 3] = ["minPcieBw", "maxPcieBw", "avgPcieBw"];

/// The vendor's 1, 0 or -1. It is never 1 while kubelet is told of a fault.
fn health_status(chip: &ChipView) -> i8 {
    let faulted =
        chip.reasons.iter().any(|it| it.cause.graded().is_some() && it.impact > Impact::Report);
    match chip.reported {
        ReportedHealth::Unknown => -1,
        ReportedHealth::Well if !faulted => 1,
        ReportedHealth::Well | ReportedHealth::Alarm(_) => 0,
    }
}

fn switched_on(rates: &Rates) -> impl Iterator<Item = &'static Row> {
    CATALOGUE.iter().filter(|(group, ..)| rates.of(*group) != Rate::Off)
}

pub fn node(page: &mut Page, snapshot: &Snapshot, rates: &Rates) {
    let version = ("exporterVersion", env!("CARGO_PKG_VERSION"));
    let chips = &snapshot.chips;
    let cards: BTreeSet<_> = chips.iter().filter_map(|it| Some(it.device.card?.card)).collect();
    // A driver that has not opened is not a node with no chips.
    let counted = !chips.is_empty() || snapshot.drivers_open();
    for &(_, name, source, help) in switched_on(rates) {
        let mut put = |labels: &Labels, count: usize| page.gauge(name, help, labels, count as f64);
        match (source, &snapshot.driver_version) {
            (Source::Version, _) => put(&[version], 1),
            (Source::Versions, Some(driver)) => put(&[("driverVersion", driver), version], 1),
            (Source::Chips, _) if counted => put(&[], chips.len()),
            (Source::Cards, _) if !cards.is_empty() => put(&[], cards.len()),
            (Source::ChipsWithStatus(status), _) if counted => {
                put(&[], chips.iter().filter(|chip| health_status(chip) == status).count());
            }
            _ => {}
        }
    }
}

/// The container, namespace and pod for a series that must stand once, however many share it.
pub fn names(holders: &[ContainerRef]) -> [&str; 3] {
    match holders {
        [] => [""; 3],
        [only] => [&only.container, &only.namespace, &only.pod],
        _ => [SEVERAL; 3],
    }
}

/// Row by row, so that the page can put each family away as soon as it is whole.
pub fn chips(page: &mut Page, chips: &[(&ChipView, &Fresh)], rates: &Rates) {
    let subjects = Vec::from_iter(chips.iter().map(|(chip, fresh)| Subject::new(chip, fresh)));
    let (own_name, shared_name): (Vec<_>, Vec<_>) =
        switched_on(rates).partition(|row| has_own_name(row));
    for row in own_name.into_iter().chain(shared_name) {
        subjects.iter().for_each(|subject| subject.put(page, row));
        if has_own_name(row) {
            page.close_families();
        }
    }
}

/// What all the series of one chip are made from.
struct Subject<'a> {
    chip: &'a ChipView,
    fresh: &'a Fresh<'a>,
    /// Sorted by [`field_order`].
    details: Vec<&'a Detail>,
    labels: [(&'static str, Cow<'a, str>); 7],
    usual: LabelText,
}

/// Length first, since many fields begin alike.
fn field_order(field: &str) -> (usize, &str) {
    (field.len(), field)
}

fn borrowed<'a>((name, value): &'a (&str, Cow<str>)) -> (&'a str, &'a str) {
    (name, value)
}

impl<'a> Subject<'a> {
    fn new(chip: &'a ChipView, fresh: &'a Fresh) -> Self {
        let mut details = Vec::from_iter(fresh.details());
        details.sort_by_key(|it| field_order(&it.field));
        let identity = &chip.device.identity;
        let [container, namespace, pod] = names(&chip.holders);
        let bus = identity.pci_address.as_deref().unwrap_or_default().to_uppercase();
        let labels = [
            ("container_name", container.into()),
            ("id", chip.device.physical.to_string().into()),
            ("model_name", identity.model.as_str().into()),
            ("namespace", namespace.into()),
            ("pcie_bus_info", bus.into()),
            ("pod_name", pod.into()),
            ("vdie_id", identity.uuid.as_deref().unwrap_or_default().into()),
        ];
        let usual = LabelText::of(labels.iter().map(borrowed));
        Self { chip, fresh, details, labels, usual }
    }

    fn details_of(&self, field: &str) -> impl Iterator<Item = &&Detail> {
        let first = self.details.partition_point(|it| field_order(&it.field) < field_order(field));
        self.details[first..].iter().take_while(move |it| it.field == field)
    }

    fn put(&self, page: &mut Page, &(_, name, source, help): &Row) {
        let Self { chip, fresh, .. } = *self;
        let identity = &chip.device.identity;
        let mut series = Series { page, name, help, of: self, renamed: None };
        match source {
            Source::Name => series.renaming("model_name", "name").put(&[], 1.0),
            Source::Serial => {
                let serial = identity.serial_number.as_deref().unwrap_or("NA");
                series.put(&[("serial_number", serial)], 1.0);
            }
            Source::Product => {
                identity.product.iter().for_each(|it| series.put(&[("product_type", it)], 1.0));
            }
            Source::Health => series.put(&[], health_status(chip).into()),
            Source::ErrorCodes if chip.reported != ReportedHealth::Unknown => series.error_codes(chip),
            Source::ProcessCount => {
                fresh.processes().iter().for_each(|all| series.put(&[], all.len() as f64));
            }
            Source::ProcessMemory => series.processes(chip, fresh.processes().unwrap_or_default()),
            Source::Container => series.container(chip, fresh.processes().unwrap_or_default()),
            Source::Partition(measure) => {
                partitions::series(page, (name, help, measure), chip, fresh)
            }
            Source::WhileHeld(_) if chip.holders.len() != 1 || chip.is_split() => {}
            Source::WhileHeld(
                Quantity::TotalMebibytes(memory) | Quantity::UsedMebibytes(memory),
            ) if chip.device.main_memory != Some(memory) => {}
            Source::Reading(quantity) | Source::WhileHeld(quantity) => {
                fresh.get(quantity).into_iter().for_each(|value| series.put(&[], value));
            }
            Source::Field(field) | Source::Lanes(field, ..) | Source::Statistics(field) => {
                self.details_of(field).for_each(|it| series.detail(source, it));
            }
            _ => {}
        }
    }
}

/// One row of the catalogue, for one chip.
struct Series<'a> {
    page: &'a mut Page,
    name: &'static str,
    help: &'static str,
    of: &'a Subject<'a>,
    /// A label's usual name, and its name here.
    renamed: Option<(&'static str, &'static str)>,
}

fn full_name(holder: &ContainerRef) -> String {
    format!("{}_{}_{}", holder.namespace, holder.pod, holder.container)
}

/// The pod that `process` belongs to. One that runs in no container, or is a stray, has none,
/// and among several containers nothing says whose it is.
fn owner<'a>(chip: &'a ChipView, process: &Process) -> Option<&'a ContainerRef> {
    let stray = chip.reasons.iter().any(
        |it| matches!(&it.cause, Cause::Processes { pids, .. } if pids.contains(&process.pid)),
    );
    chip.holder
        .as_ref()
        .filter(|_| chip.holders.len() == 1 && process.container.is_some() && !stray)
}

impl Series<'_> {
    fn renaming(&mut self, old: &'static str, new: &'static str) -> &mut Self {
        self.renamed = Some((old, new));
        self
    }

    fn put(&mut self, extra: &Labels, value: f64) {
        self.numbered(None, extra, value);
    }

    /// A label in `extra` replaces the chip's of the same name.
    fn numbered(&mut self, number: Option<usize>, extra: &Labels, value: f64) {
        let labels = if extra.is_empty() && self.renamed.is_none() {
            &self.of.usual
        } else {
            let named = |(name, value)| match self.renamed {
                Some((old, new)) if name == old => (new, value),
                _ => (name, value),
            };
            let own = self.of.labels.iter().map(borrowed).map(named);
            let kept = own.filter(|(name, _)| extra.iter().all(|it| it.0 != *name));
            &LabelText::of(kept.chain(extra.iter().copied()))
        };
        let name = number.map_or(self.name.into(), |it| format!("{}_{it}", self.name).into());
        self.page.labelled_gauge(name, self.help, labels, value);
    }

    fn error_codes(&mut self, chip: &ChipView) {
        let active = chip
            .reasons
            .iter()
            .filter(|it| matches!(it.cause, Cause::Fault { .. }) && it.end_condition == EndCondition::Clears);
        for (rank, (code, _)) in
            active.filter_map(|it| it.cause.graded()).take(MAX_ERROR_CODES).enumerate()
        {
            self.numbered((rank > 0).then_some(rank), &[], code.0 as f64);
        }
    }

    fn processes(&mut self, chip: &ChipView, processes: &[Process]) {
        let distinct: BTreeMap<_, _> = processes.iter().map(|it| (it.pid, it)).collect();
        for (pid, process) in distinct.into_iter().take(MAX_PROCESSES) {
            let owner = owner(chip, process);
            let (pid, container) = (pid.to_string(), owner.map(full_name).unwrap_or_default());
            let labels = [
                ("container_id", process.container.as_deref().unwrap_or_default()),
                ("container_name", &container),
                ("namespace", owner.map_or("", |it| &it.namespace)),
                ("pod_name", owner.map_or("", |it| &it.pod)),
                ("process_id", &pid),
            ];
            self.put(&labels, process.memory_bytes as f64 / f64::from(1 << 20));
        }
    }

    /// Kubelet does not tell a container's id, so that is known only through its processes.
    fn container(&mut self, chip: &ChipView, processes: &[Process]) {
        let own = processes.iter().find(|it| owner(chip, it).is_some());
        let id = own.and_then(|it| it.container.as_deref()).unwrap_or_default();
        for holder in &*chip.holders {
            let labels = [
                ("container_name", &*holder.container),
                ("namespace", &holder.namespace),
                ("pod_name", &holder.pod),
                ("containerID", id),
                ("containerName", &full_name(holder)),
            ];
            self.renaming("id", "npuID").put(&labels, 1.0);
        }
    }

    fn detail(&mut self, source: Source, detail: &Detail) {
        let port = detail.port.map(|(die, port)| (die.to_string(), port.to_string()));
        let mut extra = port
            .as_ref()
            .map_or(vec![], |(die, port)| vec![("port", port.as_str()), ("udie", die)]);
        let lane = match (source, detail.index) {
            (Source::Field(_), None) => None,
            (Source::Lanes(_, first, last), Some(lane)) if (first..=last).contains(&lane) => {
                Some(lane)
            }
            (Source::Statistics(_), Some(index)) if index < STATISTICS.len() => {
                extra.push(("pcie_bw_type", STATISTICS[index]));
                None
            }
            _ => return,
        };
        self.numbered(lane, &extra, detail.value);
    }
}
