//! What is kept of a node's device-info ConfigMap.

use npu_agent_mindcluster::device_info::{self, Data, FaultEntry, NAME_PREFIX};
use npu_agent_mindcluster::{separations, split};
use npu_agent_model::Policy;
use serde::{Deserialize, Serialize};

use super::ids::{chip_of, chips_of, share_number};
use super::list::Metadata;
use crate::summary::Reason;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConfigMapObject {
    metadata: Metadata,
    data: Data,
}

/// A part of `fleet --json`: a chip's codes, and the worst of their levels.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fault {
    pub chip: String,
    pub codes: Vec<String>,
    pub level: String,
}

/// Every list holds chips, where the ConfigMap may have shares or vNPUs.
#[derive(Default)]
pub struct Report {
    /// The vendor's plugin wrote it otherwise.
    pub by_agent: bool,
    pub free: Vec<String>,
    pub faulty: Vec<String>,
    pub separated: Vec<String>,
    pub held: Vec<String>,
    pub network_unhealthy: Vec<String>,
    pub faults: Vec<Fault>,
    /// Each has one chip.
    pub reasons: Vec<Reason>,
    /// The number of chips of which it names a share or a vNPU.
    pub divided_chips: usize,
    /// How many shares each chip has, if it names any.
    pub shares: Option<usize>,
}

impl Report {
    /// The node's name and its report. `policy` has the meanings of the codes.
    pub fn of(map: ConfigMapObject, policy: &Policy) -> Option<(String, Self)> {
        let node = map.metadata.name.strip_prefix(NAME_PREFIX)?.to_owned();
        let lists = device_info::Report::read(&map.data)?.device_info.device_list;
        let mut report = Self {
            by_agent: map.metadata.annotations.contains_key(separations::RECEIPT),
            separated: chips_of(
                map.data.get(separations::LIST).into_iter().flat_map(|list| split(list)),
            ),
            ..Self::default()
        };
        let (mut free, mut faulty, mut held, mut network) = (vec![], vec![], vec![], vec![]);
        for (key, list) in &lists {
            match key.rsplit_once('-').map(|(_, suffix)| suffix) {
                Some("Unhealthy") => faulty.extend(split(list)),
                Some("Recovering") => held.extend(split(list)),
                Some("NetworkUnhealthy") => network.extend(split(list)),
                Some("Fault") => report.add_faults(list, policy),
                _ => free.extend(split(list)),
            }
        }
        let ids = || free.iter().chain(&faulty).chain(&held);
        report.divided_chips = chips_of(ids().filter(|id| chip_of(id) != **id)).len();
        report.shares =
            ids().filter_map(|id| share_number(id)).max().map(|last| usize::from(last) + 1);
        [report.free, report.faulty, report.held, report.network_unhealthy] =
            [free, faulty, held, network].map(chips_of);
        Some((node, report))
    }

    fn add_faults(&mut self, list: &str, policy: &Policy) {
        for entry in serde_json::from_str::<Vec<FaultEntry>>(list).unwrap_or_default() {
            let fault = Fault {
                chip: chip_of(&entry.npu_name),
                codes: split(&entry.fault_code).map(str::to_owned).collect(),
                level: entry.fault_level.clone(),
            };
            // The vendor's plugin repeats a chip's entry for each of its shares.
            if self.faults.contains(&fault) {
                continue;
            }
            for code in &fault.codes {
                let details = entry.fault_time_and_level_map.get(code);
                let meaning = code.parse().ok().and_then(|code| policy.meaning(code));
                self.reasons.push(Reason {
                    chips: vec![fault.chip.clone()],
                    kind: "fault".to_owned(),
                    code: Some(code.clone()),
                    level: Some(
                        details.map_or(&fault.level, |details| &details.fault_level).clone(),
                    ),
                    meaning: meaning.unwrap_or("its meaning is not public").to_owned(),
                    since: details
                        .map(|details| details.fault_time / 1000)
                        .filter(|time| *time > 0),
                });
            }
            self.faults.push(fault);
        }
    }

    /// The chips that take no new work.
    pub fn unfit(&self) -> Vec<String> {
        chips_of(self.faulty.iter().chain(&self.held).chain(&self.separated))
    }
}
