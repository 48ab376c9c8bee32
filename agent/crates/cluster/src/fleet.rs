//! Every node's chips, from two paged lists. It reads the vendor's reports as well as ours.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::ListParams;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::node_plan::{CONDITION, HEALTHY};
use npu_agent_api::{client, describe};
use npu_agent_mindcluster::device_info::{Data, FaultEntry, LABEL, NAME_PREFIX, NAMESPACE, Report};
use npu_agent_mindcluster::node_metadata::CHIP_NAME;
use npu_agent_mindcluster::{separations, split};

const PAGE: u32 = 500;
const PAGE_LIMIT: Duration = Duration::from_secs(60);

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
    /// Chips that only take no new work.
    pub held: Vec<String>,
    pub network_unhealthy: Vec<String>,
    pub faults: Vec<Fault>,
    /// The node's condition, where chips are unfit.
    pub message: Option<String>,
}

#[derive(Serialize)]
pub struct Fault {
    pub chip: String,
    pub codes: Vec<String>,
    pub level: String,
}

async fn each<K: Clone + Debug + DeserializeOwned>(
    api: kube::Api<K>,
    mut options: ListParams,
    mut take: impl FnMut(K),
) -> Result<()> {
    options.limit = Some(PAGE);
    loop {
        let page = tokio::time::timeout(PAGE_LIMIT, api.list(&options))
            .await?
            .map_err(|error| anyhow!(describe(&error)))?;
        options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        page.items.into_iter().for_each(&mut take);
        if options.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Worst first.
pub async fn gather() -> Result<Vec<Member>> {
    let client = client().await?;
    let mut members = BTreeMap::new();
    let nodes = each(kube::Api::all(client.clone()), ListParams::default(), |node: Node| {
        members.extend(member(&node).map(|it| (it.node.clone(), it)))
    });
    nodes.await.context("cannot list nodes")?;
    let reports = ListParams::default().labels(&format!("{}={}", LABEL.0, LABEL.1));
    let reports = each(kube::Api::namespaced(client, NAMESPACE), reports, |map: ConfigMap| {
        if let Some(member) =
            map.name_any().strip_prefix(NAME_PREFIX).and_then(|node| members.get_mut(node))
        {
            member.add(&map.data.unwrap_or_default());
        }
    });
    reports.await.context("cannot list the nodes' reports")?;
    let mut members: Vec<_> = members.into_values().collect();
    members.sort_by_key(|it| {
        Reverse((
            it.chips.saturating_sub(it.fit),
            it.faulty.len(),
            it.network_unhealthy.len(),
            it.faults.len(),
        ))
    });
    Ok(members)
}

fn member(node: &Node) -> Option<Member> {
    let status = node.status.as_ref()?;
    let resource =
        format!("huawei.com/{}", node.labels().get("accelerator")?.strip_prefix("huawei-")?);
    let count = |all: &Option<BTreeMap<_, Quantity>>| all.as_ref()?.get(&resource)?.0.parse().ok();
    let allocatable: usize = count(&status.allocatable).unwrap_or(0);
    // The label knows of busy chips that are held, and only kubelet knows of a dead agent.
    let labelled = node.labels().get(HEALTHY).and_then(|count| count.parse().ok());
    let condition =
        status.conditions.iter().flatten().find(|it| it.type_ == CONDITION && it.status == "False");
    Some(Member {
        node: node.name_any(),
        model: node.labels().get(CHIP_NAME).cloned().unwrap_or_default(),
        chips: count(&status.capacity).unwrap_or(0),
        fit: labelled.map_or(allocatable, |fit| allocatable.min(fit)),
        message: condition.and_then(|it| it.message.clone()),
        ..Member::default()
    })
}

impl Member {
    fn add(&mut self, data: &Data) {
        let ids = |list: &str| split(list).map(str::to_owned).collect();
        self.separated = ids(data.get(separations::LIST).map_or("", String::as_str));
        for (key, list) in Report::read(data).unwrap_or_default().device_info.device_list {
            match key.rsplit_once('-').map(|(_, suffix)| suffix) {
                Some("Unhealthy") => self.faulty = ids(&list),
                Some("Recovering") => self.held = ids(&list),
                Some("NetworkUnhealthy") => self.network_unhealthy = ids(&list),
                Some("Fault") => {
                    let entries: Vec<FaultEntry> = serde_json::from_str(&list).unwrap_or_default();
                    let fault = |it: FaultEntry| Fault {
                        codes: ids(&it.fault_code),
                        chip: it.npu_name,
                        level: it.fault_level,
                    };
                    self.faults = entries.into_iter().map(fault).collect();
                }
                _ => {}
            }
        }
    }
}
