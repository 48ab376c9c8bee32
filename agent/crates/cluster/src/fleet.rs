//! Summarises every node's chips, from the list of nodes and the list of device-info ConfigMaps.
//! It also works for nodes that run the vendor's plugin.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::ListParams;
use npu_agent_api::{client, describe};
use npu_agent_mindcluster::device_info::{Data, FaultEntry, LABEL, NAME_PREFIX, NAMESPACE, Report};
use npu_agent_mindcluster::node_metadata::CHIP_NAME;
use npu_agent_mindcluster::{separations, split};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::condition::conditions;
use crate::node_plan::{CONDITION, HEALTHY_LABEL};

const PAGE_SIZE: u32 = 500;
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// A row of `fleet --json`. Scripts read it: add fields, and change none.
#[derive(Default, Serialize)]
pub struct Member {
    pub node: String,
    pub model: String,
    pub chips: usize,
    pub fit: usize,
    /// Chips that work must leave.
    pub faulty: Vec<String>,
    pub separated: Vec<String>,
    /// Chips that take no new work, while running work may stay.
    pub held: Vec<String>,
    pub network_unhealthy: Vec<String>,
    pub faults: Vec<Fault>,
    /// The message of the node's condition, if chips are unfit.
    pub message: Option<String>,
}

#[derive(Serialize)]
pub struct Fault {
    pub chip: String,
    pub codes: Vec<String>,
    pub level: String,
}

/// Lists objects page by page, so that a large cluster's are never all in memory.
async fn for_each_object<K: Clone + Debug + DeserializeOwned>(
    api: kube::Api<K>,
    mut options: ListParams,
    mut visit: impl FnMut(K),
) -> Result<()> {
    options.limit = Some(PAGE_SIZE);
    loop {
        let answer = timeout(PAGE_TIMEOUT, api.list(&options)).await?;
        let page = answer.map_err(|error| anyhow!(describe(&error)))?;
        for object in page.items {
            visit(object);
        }
        options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if options.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// The nodes that have chips, worst first.
pub async fn gather() -> Result<Vec<Member>> {
    let client = client().await?;
    let mut members = BTreeMap::new();

    let add_node = |node: Node| {
        if let Some(member) = Member::of(&node) {
            members.insert(member.node.clone(), member);
        }
    };
    for_each_object(kube::Api::all(client.clone()), ListParams::default(), add_node)
        .await
        .context("cannot list nodes")?;

    let add_report = |map: ConfigMap| {
        if let Some(node) = map.name_any().strip_prefix(NAME_PREFIX)
            && let Some(member) = members.get_mut(node)
        {
            member.add_report(&map.data.unwrap_or_default());
        }
    };
    let only_reports = ListParams::default().labels(&format!("{}={}", LABEL.0, LABEL.1));
    for_each_object(kube::Api::namespaced(client, NAMESPACE), only_reports, add_report)
        .await
        .context("cannot list the nodes' reports")?;

    let mut members: Vec<_> = members.into_values().collect();
    members.sort_by_key(|member| {
        let unfit = member.chips.saturating_sub(member.fit);
        Reverse((unfit, member.faulty.len(), member.network_unhealthy.len(), member.faults.len()))
    });
    Ok(members)
}

impl Member {
    fn of(node: &Node) -> Option<Self> {
        let status = node.status.as_ref()?;
        let family = node.labels().get("accelerator")?.strip_prefix("huawei-")?;
        let resource = format!("huawei.com/{family}");
        let count = |resources: &Option<BTreeMap<_, Quantity>>| {
            resources.as_ref()?.get(&resource)?.0.parse().ok()
        };
        // Either count can be too high, so the lower one is taken. Kubelet's includes chips that
        // are withheld while in use, and the label goes stale if the agent dies.
        let allocatable: usize = count(&status.allocatable).unwrap_or(0);
        let labelled = node.labels().get(HEALTHY_LABEL).and_then(|count| count.parse().ok());
        let unfit_condition = conditions(node)
            .find(|condition| condition.type_ == CONDITION && condition.status == "False");
        Some(Self {
            node: node.name_any(),
            model: node.labels().get(CHIP_NAME).cloned().unwrap_or_default(),
            chips: count(&status.capacity).unwrap_or(0),
            fit: labelled.map_or(allocatable, |fit| allocatable.min(fit)),
            message: unfit_condition.and_then(|condition| condition.message.clone()),
            ..Self::default()
        })
    }

    /// Adds what the node's device-info ConfigMap says.
    fn add_report(&mut self, data: &Data) {
        self.separated = items(data.get(separations::LIST).map_or("", String::as_str));
        for (key, list) in Report::read(data).unwrap_or_default().device_info.device_list {
            match key.rsplit_once('-').map(|(_, suffix)| suffix) {
                Some("Unhealthy") => self.faulty = items(&list),
                Some("Recovering") => self.held = items(&list),
                Some("NetworkUnhealthy") => self.network_unhealthy = items(&list),
                Some("Fault") => {
                    let entries: Vec<FaultEntry> = serde_json::from_str(&list).unwrap_or_default();
                    self.faults = entries.into_iter().map(Fault::of).collect();
                }
                _ => {}
            }
        }
    }
}

impl Fault {
    fn of(entry: FaultEntry) -> Self {
        Self { chip: entry.npu_name, codes: items(&entry.fault_code), level: entry.fault_level }
    }
}

/// The items of a comma-separated list.
fn items(list: &str) -> Vec<String> {
    split(list).map(str::to_owned).collect()
}
