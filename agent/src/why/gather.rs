//! Reads the facts about a pod. Only the pod itself must be readable.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Event, Node, NodeStatus, Pod};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, LogParams, ObjectMeta};
use kube::{Api, Client, ResourceExt};
use npu_agent_cluster::summary::{self, has_outdated_device_info};
use npu_agent_mindcluster::device_info::{NAME_PREFIX, NAMESPACE};
use npu_agent_model::{DRA_DRIVER, PodName};

use super::facts::{Facts, Neighbours, PublishedDevice, Subject, time_of};
use super::reader::{ReadError, ask, get, list};
use super::{claims, node_health, requests, room, start};

const LOG_LINES: i64 = 500;
const LOG_BYTES: i64 = 1 << 20;
const GROUP_ANNOTATION: &str = "scheduling.k8s.io/group-name";

struct Gatherer {
    client: Client,
    facts: Facts,
}

pub async fn gather(client: Client, name: PodName) -> Result<Facts> {
    let pod = match get(&Api::<Pod>::namespaced(client.clone(), &name.namespace), &name.name).await
    {
        Ok(pod) => pod.map(Subject::from),
        Err(ReadError::Forbidden(why)) => bail!("cannot read pod {name}: {why}"),
        Err(error) => bail!("cannot read pod {name}: {error}"),
    };
    let mut gatherer = Gatherer { client, facts: Facts::new(name, Timestamp::now()) };
    gatherer.read_events(pod.as_ref()).await;
    let Some(pod) = pod else {
        let PodName { namespace, name } = &gatherer.facts.name;
        ensure!(
            !gatherer.facts.events.is_empty(),
            "there is no pod {name} in namespace {namespace}; name another namespace with -n"
        );
        return Ok(gatherer.facts);
    };
    gatherer.read_claims(&pod).await;
    match pod.node() {
        Some(node) => gatherer.read_for_bound(&pod, node).await,
        None => gatherer.read_for_unbound(&pod).await,
    }
    Ok(Facts { pod: Some(pod), ..gatherer.facts })
}

impl Gatherer {
    /// Notes a failure as something that was not checked.
    fn note<T>(&mut self, what: &str, outcome: Result<T, ReadError>) -> Option<T> {
        let note = outcome.as_ref().err().map(|error| format!("{what}: {error}."));
        self.facts.unread.extend(note.filter(|note| !self.facts.unread.contains(note)));
        outcome.ok()
    }

    fn namespace(&self) -> &str {
        &self.facts.name.namespace
    }

    async fn events_of(
        &self,
        namespace: &str,
        kind: &str,
        name: &str,
    ) -> Result<Vec<Event>, ReadError> {
        let api = Api::<Event>::namespaced(self.client.clone(), namespace);
        let about = format!("involvedObject.kind={kind},involvedObject.name={name}");
        let mut events = list(&api, &about, Some).await?;
        // Times are in whole seconds. Among equal ones, the order of storing is the better guess.
        let stored = |event: &Event| event.resource_version()?.parse::<u64>().ok();
        events.sort_by_key(|event| (time_of(event), stored(event)));
        Ok(events)
    }

    async fn read_events(&mut self, pod: Option<&Subject>) {
        let events = self.events_of(self.namespace(), "Pod", &self.facts.name.name).await;
        let mut events = self.note("The pod's Events", events).unwrap_or_default();
        // A StatefulSet or a Volcano job gives a new pod the name of the one before it.
        if let Some(pod) = pod {
            events.retain(|event| {
                event.involved_object.uid.as_ref().is_none_or(|uid| *uid == pod.uid)
            });
        }
        self.facts.events = events;
    }

    async fn read_claims(&mut self, pod: &Subject) {
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), self.namespace());
        for name in claims::names(pod) {
            if let Some(claim) = self.note("The pod's ResourceClaims", get(&api, &name).await) {
                self.facts.claims.insert(name, claim);
            }
        }
    }

    async fn read_for_bound(&mut self, pod: &Subject, node: &str) {
        let found = get(&Api::<Node>::all(self.client.clone()), node).await;
        self.facts.nodes =
            self.note("The node, and its chips' health now", found).map(Vec::from_iter);
        self.read_device_info(node).await;
        let events = self.events_of("default", "Node", node).await;
        self.facts.node_events = self.note("The node's Events", events).unwrap_or_default();

        let pods = Api::<Pod>::namespaced(self.client.clone(), self.namespace());
        for container in start::logs_to_read(pod) {
            let options = LogParams {
                container: Some(container.clone()),
                tail_lines: Some(LOG_LINES),
                limit_bytes: Some(LOG_BYTES),
                ..LogParams::default()
            };
            let log = self.read_log(&pods, &options).await;
            if let Some(log) = self.note("The pod's log, for the driver's errors", log) {
                self.facts.logs.push((container, log));
            }
        }
    }

    /// `Api::logs` refuses a log that is not UTF-8, as one that is cut short can be.
    async fn read_log(&self, pods: &Api<Pod>, options: &LogParams) -> Result<String, ReadError> {
        let request = kube::core::Request::new(pods.resource_url());
        let request = request.logs(&self.facts.name.name, options);
        let request = request.map_err(|error| ReadError::Failed(error.to_string()))?;
        let (status, bytes) = ask(async {
            let reply = self.client.send(request.map(Into::into)).await?;
            Ok((reply.status(), reply.into_body().collect_bytes().await?))
        })
        .await?;
        match status.as_u16() {
            200 => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            403 => Err(ReadError::Forbidden(status.to_string())),
            _ => Err(ReadError::Failed(format!("the server answers {status}"))),
        }
    }

    async fn read_for_unbound(&mut self, pod: &Subject) {
        let has_claims = !self.facts.claims.is_empty();
        if requests::of(&pod.spec).is_empty() && !has_claims {
            return;
        }
        let nodes = list(&Api::<Node>::all(self.client.clone()), "", reduce_node).await;
        self.facts.nodes = self.note("The nodes, with their chips, labels and taints", nodes);
        for node in room::nodes_to_inspect(pod, self.facts.nodes.as_deref().unwrap_or_default()) {
            self.read_neighbours(&node).await;
            self.read_device_info(&node).await;
        }
        if has_claims {
            self.read_published_devices().await;
        }
        if let Some(group) = pod.annotations.get(GROUP_ANNOTATION) {
            self.read_group(group).await;
        }
    }

    async fn read_neighbours(&mut self, node: &str) {
        let fields = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
        let reduce = |pod: Pod| {
            let name = PodName { namespace: pod.namespace()?, name: pod.name_any() };
            Some((name, Subject::from(pod))).filter(|(_, pod)| !requests::of(&pod.spec).is_empty())
        };
        let all = list(&Api::<Pod>::all(self.client.clone()), &fields, reduce).await;
        let neighbours = match self.note("Other namespaces' pods, which may hold the chips", all) {
            Some(pods) => Neighbours { pods, complete: true },
            None => {
                let own = Api::<Pod>::namespaced(self.client.clone(), self.namespace());
                let pods = list(&own, &fields, reduce).await.unwrap_or_default();
                Neighbours { pods, complete: false }
            }
        };
        self.facts.neighbours.insert(node.to_owned(), neighbours);
    }

    async fn read_device_info(&mut self, node: &str) {
        if self.facts.node(node).is_some_and(|node| has_outdated_device_info(node.annotations())) {
            self.facts.device_info.insert(node.to_owned(), None);
            return;
        }
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), NAMESPACE);
        let found = get(&api, &format!("{NAME_PREFIX}{node}")).await;
        if let Some(map) =
            self.note("The device-info ConfigMap, for network faults and Volcano", found)
        {
            self.facts
                .device_info
                .insert(node.to_owned(), map.map(|map| map.data.unwrap_or_default()));
        }
    }

    async fn read_published_devices(&mut self) {
        let slices = Api::<ResourceSlice>::all(self.client.clone());
        let published = list(&slices, &format!("spec.driver={DRA_DRIVER}"), devices_in).await;
        self.facts.published = self.note("The ResourceSlices, which list the chips", published);

        let held = |claim| claims::devices(&claim);
        let claimed = list(&Api::<ResourceClaim>::all(self.client.clone()), "", held).await;
        let claimed = self.note("Other namespaces' claims, which may hold the chips", claimed);
        self.facts.claimed = claimed.map(FromIterator::from_iter);
    }

    async fn read_group(&mut self, name: &str) {
        // The name comes from an annotation, and goes into a path.
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte)) {
            return;
        }
        let kind = GroupVersionKind::gvk("scheduling.volcano.sh", "v1beta1", "PodGroup");
        let kind = ApiResource::from_gvk(&kind);
        let api =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), self.namespace(), &kind);
        let Some(group) = self.note("Volcano's PodGroup", ask(api.get(name)).await) else { return };
        let conditions = group.data["status"]["conditions"].as_array().into_iter().flatten();
        let mut refusals = conditions.filter(|condition| {
            condition["type"] == "Unschedulable" && condition["status"] == "True"
        });
        let message = refusals.next_back().and_then(|condition| condition["message"].as_str());
        self.facts.group_message = message.map(str::to_owned);
    }
}

/// Keeps the little that scheduling depends on, and only of a node that has devices.
fn reduce_node(node: Node) -> Option<Node> {
    if !node_health::has_agent(&node) && requests::offered_by(&node).next().is_none() {
        return None;
    }
    let Node { metadata: ObjectMeta { name, labels, mut annotations, .. }, spec, status } = node;
    if let Some(annotations) = &mut annotations {
        annotations.retain(|key, _| key == summary::ANNOTATION);
    }
    let NodeStatus { capacity, allocatable, conditions, .. } = status.unwrap_or_default();
    let status = NodeStatus { capacity, allocatable, conditions, ..NodeStatus::default() };
    Some(Node {
        metadata: ObjectMeta { name, labels, annotations, ..ObjectMeta::default() },
        spec,
        status: Some(status),
    })
}

fn devices_in(slice: ResourceSlice) -> Vec<PublishedDevice> {
    let devices = slice.spec.devices.unwrap_or_default().into_iter();
    let published = devices.map(|device| {
        let kind = device.attributes.and_then(|mut attributes| attributes.remove("type")?.string);
        let node = slice.spec.pool.name.clone();
        PublishedDevice { node, name: device.name, kind: kind.unwrap_or_default() }
    });
    published.collect()
}
