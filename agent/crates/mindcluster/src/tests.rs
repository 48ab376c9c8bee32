mod fuzz_annotations;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_agent_model::{
    Alarm, AlarmView, Cause, ChipView, ContainerRef, EndCondition, Impact, KubeletId, Level,
    OperatorEdit, Pod, PodListing, PodName, Pods, Reason, ReportedHealth, ResourceRequest,
    Snapshot, Timestamp,
};
use npu_hal::{Device, DeviceId, FaultCode, LogicalId, PhysicalId, SuperPod};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::admission::Admission;
use crate::device_info::{self, DeviceInfo, Report};
use crate::id_list::{join, split};
use crate::{node_info, node_metadata, pod_annotations, policy_documents, separations};

const RESOURCE: &str = "huawei.com/Ascend910";

fn id(number: u32) -> DeviceId {
    DeviceId(format!("Ascend910-{number}"))
}

fn server(chips: u32, change: impl Fn(&mut Device)) -> Snapshot {
    let chip = |number| {
        let mut device = Device::default();
        device.id = id(number);
        device.resource = RESOURCE.into();
        device.physical = PhysicalId(number);
        device.identity.family = "Ascend910B".into();
        change(&mut device);
        ChipView {
            kubelet_id: KubeletId::named_after(&device.id),
            device: Arc::new(device),
            reported: ReportedHealth::Well,
            ..ChipView::default()
        }
    };
    Snapshot { chips: (0..chips).map(chip).collect(), complete: true, ..Snapshot::default() }
}

fn reason(cause: Cause, impact: Impact, unix_ms: u64) -> Reason {
    Reason {
        cause,
        impact,
        since: Timestamp { unix_ms, ..Timestamp::default() },
        end_condition: EndCondition::Clears,
    }
}

fn fault(code: u64, level: Level) -> Cause {
    Cause::Fault { code: FaultCode(code), level, meaning: String::new() }
}

fn lists(snapshot: &Snapshot) -> BTreeMap<String, String> {
    Report::read(&device_info::render(snapshot, &Pods::new(), 0)).unwrap().device_info.device_list
}

/// The codes are those that Go's `encoding/json` leads to.
#[test]
fn the_check_code_is_gos() {
    let code = |list: &[(&str, &str)], update_time| {
        let device_list =
            list.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        DeviceInfo { device_list, update_time }.check_code()
    };
    assert_eq!(code(&[], 0), "de66ee6ed1e7a46ba95255b4ea0de48d161dc047b75109471eb7b85d1ea230aa");
    let awkward = "<>&/\"\\\n\t\u{8}\u{c}\u{1}\u{7f}\u{2028}\u{2029}é";
    assert_eq!(
        code(&[("k", awkward)], 1),
        "b9e3b9aa2df9e34b8f6e6565ee6b780418905360e4b6958ced3c190d04eb3085"
    );
}

#[test]
fn a_report_with_two_faults_hashes_as_the_vendors_would() {
    let mut snapshot = server(12, |_| {});
    snapshot.chips.retain(|chip| [2, 3, 10, 11].contains(&chip.device.physical.0));
    snapshot.chips[0].reasons.push(reason(
        fault(0x8107_8603, Level::PreSeparate),
        Impact::Report,
        1_759_999_990_000,
    ));
    snapshot.chips[1].reasons.push(reason(
        fault(0x80E0_1801, Level::Separate),
        Impact::Evict,
        1_759_999_995_000,
    ));
    let data = device_info::render(&snapshot, &Pods::new(), 1_760_000_000);
    let end = r#""SuperPodID":-2,"ServerIndex":-2,"CheckCode":"33fccbef066ce5153a6bb3c4c32338b6fa08a9c09275ffce7034f37a57565536"}"#;
    assert!(data["DeviceInfoCfg"].ends_with(end), "{data:?}");
}

#[test]
fn a_chip_that_is_only_held_is_never_published_as_a_reason_to_evict() {
    let mut snapshot = server(4, |_| {});
    snapshot.chips[0].reasons.push(reason(Cause::Cordon { note: None }, Impact::Withhold, 0));
    snapshot.chips[1].reasons.push(reason(
        fault(0x80C9_8009, Level::RestartRequest),
        Impact::Withhold,
        0,
    ));
    snapshot.chips[2].reasons.push(reason(Cause::Lost, Impact::Evict, 0));
    let lists = lists(&snapshot);
    let list = |suffix: &str| lists[&format!("{RESOURCE}{suffix}")].as_str();
    assert_eq!(
        [list(""), list("-Recovering"), list("-Unhealthy")],
        ["Ascend910-3", "Ascend910-0,Ascend910-1", "Ascend910-2"]
    );
    let faults: Vec<Value> = serde_json::from_str(list("-Fault")).unwrap();
    let faults: Vec<_> = faults
        .iter()
        .map(|fault| json!([fault["npu_name"], fault["fault_code"], fault["fault_level"]]))
        .collect();
    assert_eq!(
        faults,
        [
            json!(["Ascend910-1", "80C98009", "PreSeparateNPU"]),
            json!(["Ascend910-2", "40F84E00", "RestartNPU"])
        ]
    );
}

#[test]
fn a_310_has_only_keys_of_its_own_family() {
    let snapshot = server(1, |device| {
        device.resource = "huawei.com/Ascend310".into();
        device.identity.family = "Ascend310".into();
    });
    let keys = Vec::from_iter(lists(&snapshot).into_keys());
    assert_eq!(
        keys,
        ["huawei.com/Ascend310", "huawei.com/Ascend310-Fault", "huawei.com/Ascend310-Unhealthy"]
    );
}

fn super_pod_of_950s() -> Snapshot {
    server(2, |device| {
        let mut pod = SuperPod::default();
        pod.id = 3;
        pod.server_index = 1;
        pod.rack = 7;
        pod.kind = 1;
        pod.chip = 99;
        device.id = DeviceId(format!("npu-{}", device.physical));
        device.resource = "huawei.com/npu".into();
        device.super_pod = Some(pod);
        device.logical = Some(LogicalId(1 - device.physical.0));
        let identity = &mut device.identity;
        identity.family = "Ascend950".into();
        identity.name = "Ascend950DT".into();
        identity.splittable_cores = Some(0);
        identity.board = Some("Atlas 950 SuperPoD".into());
    })
}

#[test]
fn a_950_node_has_the_vendors_labels_and_annotations() {
    let by_hand = BTreeMap::from(
        ["servertype", "host-arch"].map(|key| (key.to_owned(), "by-hand".to_owned())),
    );
    let expected = json!({
        "accelerator": "huawei-npu",
        "accelerator-type": "950-SuperPod-Atlas-8",
        "huawei.com/topotree.rackid": "7",
        "huawei.com/topotree.serverid": "1",
        "huawei.com/topotree.superpodid": "3",
        "node.kubernetes.io/npu.chip.name": "Ascend950DT",
        "servertype": "npu-8255",
    });
    assert_eq!(json!(node_metadata::labels(&super_pod_of_950s(), &by_hand)), expected);
    let expected = json!({
        "baseDeviceInfos": r#"{"npu-0":{"DeviceID":1,"IP":"","SuperDeviceID":99},"npu-1":{"DeviceID":0,"IP":"","SuperDeviceID":99}}"#,
        "rackID": "7",
        "serverIndex": "1",
        "serverType": "npu",
        "superPodID": "3",
    });
    assert_eq!(
        json!(node_metadata::annotations(&super_pod_of_950s(), &BTreeMap::new(), false)),
        expected
    );
}

#[test]
fn a_partial_list_of_chips_is_never_published() {
    let mut partial = server(7, |_| {});
    partial.complete = false;
    let whole =
        node_metadata::annotations(&server(8, |_| {}), &BTreeMap::new(), false)["baseDeviceInfos"]
            .clone()
            .unwrap();
    for present in [BTreeMap::new(), BTreeMap::from([("baseDeviceInfos".to_owned(), whole)])] {
        assert!(
            !node_metadata::annotations(&partial, &present, false).contains_key("baseDeviceInfos")
        );
    }
}

/// A node on which pods are admitted one at a time.
#[derive(Default)]
struct Node {
    snapshot: Snapshot,
    listing: PodListing,
    pods: Pods,
}

impl Node {
    /// Creates a pod that asks for `count` chips, with Volcano's annotation.
    fn bind(&mut self, name: &str, count: usize, annotation: &str) -> PodName {
        let name = PodName { namespace: "default".into(), name: name.into() };
        let resource = &self.snapshot.chips[0].device.resource;
        let pod = Pod {
            name: name.clone(),
            uid: name.name.clone(),
            requests: vec![ResourceRequest {
                container: "main".into(),
                resource: resource.clone(),
                count,
                listed: true,
            }],
            annotations: BTreeMap::from([(resource.clone(), annotation.to_owned())]),
            ..Pod::default()
        };
        self.pods.insert(name.clone(), Arc::new(pod));
        name
    }

    /// Allocates the ids that are named after `namesakes`, and returns the chips that the pod gets.
    fn admit(
        &mut self,
        name: &PodName,
        namesakes: BTreeSet<DeviceId>,
    ) -> Result<BTreeSet<DeviceId>, String> {
        let ids: BTreeSet<_> = namesakes.iter().map(KubeletId::named_after).collect();
        self.listing.insert(name.clone(), Vec::new());
        let Self { snapshot, listing, pods } = &*self;
        let admission =
            Admission { snapshot, resource: &snapshot.chips[0].device.resource, listing, pods };
        let caller =
            admission.caller(ids.len(), |_| false, |_| false).map_err(|unsure| unsure.why)?;
        let mappings = admission.assign(caller, &ids).map_err(|error| error.to_string())?;
        self.listing.insert(name.clone(), ids.into_iter().map(|id| (id, "main".into())).collect());
        Arc::make_mut(&mut self.snapshot.id_mappings).extend(mappings.clone());
        Ok(mappings.into_iter().map(|(_, mapping)| mapping.chip).collect())
    }
}

fn node_of_eight() -> Node {
    Node { snapshot: server(8, |_| {}), ..Node::default() }
}

#[test]
fn a_950s_annotation_is_in_logical_ids() {
    let mut node = Node { snapshot: super_pod_of_950s(), ..Node::default() };
    let pod = node.bind("job", 1, "npu-0");
    let named = |id: &str| BTreeSet::from([DeviceId(id.into())]);
    assert_eq!(node.admit(&pod, named("npu-0")), Ok(named("npu-1")));
}

#[test]
fn nothing_is_guessed() {
    let mut two_waiting = node_of_eight();
    let first = two_waiting.bind("a", 1, "Ascend910-1");
    let second = two_waiting.bind("b", 1, "Ascend910-2");
    two_waiting.listing.insert(first, Vec::new());
    assert!(two_waiting.admit(&second, [id(0)].into()).unwrap_err().starts_with("2 pods could be"));

    // The watch still shows the pod that had this name before.
    let mut replaced = node_of_eight();
    let name = replaced.bind("w-0", 1, "Ascend910-1");
    replaced.admit(&name, [id(1)].into()).unwrap();
    assert!(replaced.admit(&name, [id(0)].into()).unwrap_err().ends_with("has not been seen"));
}

#[test]
fn an_annotation_of_the_wrong_size_is_refused() {
    for (annotation, words) in [
        ("Ascend910-1", "1 too few chips"),
        ("Ascend910-1,Ascend910-1", "names Ascend910-1 twice"),
        ("Ascend910-1,Ascend910-2,Ascend910-3", "names 3 chips, and it asks for 2"),
    ] {
        let mut node = node_of_eight();
        let pod = node.bind("job", 2, annotation);
        assert!(
            node.admit(&pod, [id(4), id(5)].into()).unwrap_err().contains(words),
            "{annotation}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_ids_kubelet_picks_each_pod_gets_its_own_chips_and_no_chip_goes_twice(
        volcano in Just(Vec::from_iter(0..8u32)).prop_shuffle(),
        kubelet in Just(Vec::from_iter(0..8u32)).prop_shuffle(),
        foreign: [bool; 4],
        order in Just(vec![0usize, 1, 2, 3]).prop_shuffle(),
    ) {
        let mut node = node_of_eight();
        let two = |from: &[u32], at: usize| BTreeSet::from([id(from[at * 2]), id(from[at * 2 + 1])]);
        let annotation = |at: usize| if foreign[at] { String::new() } else { join(two(&volcano, at)) };
        let pods: Vec<_> = (0..4).map(|at| node.bind(&format!("pod-{at}"), 2, &annotation(at))).collect();
        let mut given = BTreeSet::new();
        for at in order {
            let chips = node.admit(&pods[at], two(&kubelet, at)).unwrap();
            prop_assert!(foreign[at] || chips == two(&volcano, at));
            given.extend(chips);
        }
        prop_assert_eq!(given.len(), 8);
    }
}

#[test]
fn a_separated_chip_that_is_away_at_takeover_is_adopted_when_it_returns() {
    let reasons = r#"{"Ascend910-7":[{"upgrade_time":5,"fault_code":"80e01801","fault_level":"ManuallySeparateNPU","upgrade_type":"FaultFrequency"}]}"#;
    let vendors = [("ManuallySeparateNPU", "Ascend910-7,typo"), ("UpgradeFaultReason", reasons)];
    let vendors = BTreeMap::from(vendors.map(|(key, value)| (key.to_owned(), value.to_owned())));
    let without = server(7, |_| {});
    let mut ours = separations::render(&without);
    separations::carry_forward(&vendors, None, &without, &mut ours);
    assert_eq!(ours["ManuallySeparateNPU"], "Ascend910-7");

    let edits =
        separations::edits(&ours, Some(&separations::receipt(&without)), &server(8, |_| {}));
    let (code, level) = (FaultCode(0x80E0_1801), Level::ManuallySeparate);
    assert_eq!(
        edits,
        [OperatorEdit::Adopt { chip: id(7), die_id: None, code, level, unix_ms: Some(5) }]
    );
}

#[test]
fn only_a_pod_of_the_vendors_is_adopted_and_its_record_is_never_overwritten() {
    let mut node = node_of_eight();
    let name = node.bind("w-0", 1, "Ascend910-4");
    node.admit(&name, [id(1)].into()).unwrap();
    // The watch still shows the predecessor of the pod that was just admitted.
    let old = Arc::make_mut(node.pods.get_mut(&name).unwrap());
    old.uid = "old".into();
    old.started = true;
    old.annotations.extend(
        [("huawei.com/AscendReal", "Ascend910-6"), ("predicate-time", "1")]
            .map(|(key, value)| (key.into(), value.into())),
    );
    let seen = |node: &Node| {
        let Node { snapshot, listing, pods } = node;
        let admission = Admission { snapshot, resource: RESOURCE, listing, pods };
        (
            Vec::from_iter(
                admission.adoptions().into_iter().map(|(id, mapping)| (id, mapping.chip)),
            ),
            admission.unadopted(&pods[&name]),
        )
    };
    assert_eq!(seen(&node), (vec![], true));
    node.snapshot.id_mappings = Default::default();
    assert_eq!(seen(&node), (vec![(KubeletId::named_after(&id(1)), id(6))], true));
}

#[test]
fn a_host_alarm_is_published_as_harmless_while_clusterd_would_take_a_busy_node_for_idle() {
    let mut snapshot = server(2, |_| {});
    let status = |snapshot: &Snapshot, pods: &Pods, level| {
        let (code, place, meaning) = ("2C000031".to_owned(), String::new(), String::new());
        let record = json!({"kind": "System", "number": 4});
        let view = AlarmView {
            alarm: Alarm { code, place, meaning, level, record },
            level,
            listed: Some(level),
            may_evict: true,
            since: Timestamp::default(),
            end_condition: EndCondition::Clears,
        };
        let report = node_info::render(&[view], node_info::has_unseen_work(snapshot, pods));
        serde_json::from_str::<Value>(&report.unwrap()).unwrap()["NodeInfo"]["NodeStatus"].take()
    };
    assert_eq!(status(&snapshot, &Pods::new(), Level::PreSeparate), "PreSeparate");
    let holder =
        ContainerRef { namespace: "a".into(), pod: "job".into(), container: "main".into() };
    let annotations = [(pod_annotations::REAL.to_owned(), id(0).0)].into();
    let seen = [(holder.pod_name(), Arc::new(Pod { annotations, ..Pod::default() }))].into();
    snapshot.chips[0].holders = [holder].into();
    assert_eq!(status(&snapshot, &Pods::new(), Level::PreSeparate), "Healthy");
    assert_eq!(status(&snapshot, &Pods::new(), Level::Separate), "UnHealthy");
    assert_eq!(status(&snapshot, &seen, Level::PreSeparate), "PreSeparate");
}

#[test]
fn a_refusal_quotes_only_the_start_of_a_long_annotation() {
    let mut node = node_of_eight();
    let pod = node.bind("job", 1, &"é".repeat(100_000));
    let expected =
        format!("its annotation names \"{}…\", which this node does not have", "é".repeat(64));
    assert_eq!(node.admit(&pod, [id(0)].into()), Err(expected));
}

#[test]
fn the_largest_requests_do_not_overflow() {
    let mut node = node_of_eight();
    let name = node.bind("job", 1, "Ascend910-1");
    let requests = &mut Arc::make_mut(node.pods.get_mut(&name).unwrap()).requests;
    requests.push(ResourceRequest { count: usize::MAX, listed: false, ..requests[0].clone() });
    assert_eq!(node.admit(&name, [id(0)].into()), Ok([id(1)].into()));
}

#[test]
fn a_document_may_have_a_byte_order_mark_and_no_value_is_read_in_part() {
    let levels = policy_documents::DOCUMENTS
        .iter()
        .find(|document| document.name == policy_documents::LEVELS)
        .unwrap();
    let read = |start: &str, code: &str| {
        levels.apply(
            &format!("{start}{}", json!({"SeparateNPUCodes": [code]})),
            &mut Default::default(),
        )
    };
    assert_eq!(read("\u{feff}", "80E01801"), Ok(Default::default()));
    assert!(read("", &format!("{:64}80E01802", "80E01801")).is_err());
}

#[test]
fn a_yaml_error_is_short_and_still_names_its_line() {
    let mut documents = policy_documents::DOCUMENTS.iter();
    let yaml =
        documents.find(|document| document.name == policy_documents::REPEAT_OFFENDERS).unwrap();
    let text = format!("enabled: true\nseparate: {}\n", "9".repeat(5000));
    let why = yaml.apply(&text, &mut Default::default()).unwrap_err().to_string();
    assert!(why.len() < 300 && why.contains("line 2"), "{why}");
}

#[test]
fn an_id_that_kubelet_offers_a_second_time_is_neither_advised_nor_accepted() {
    let mut node = node_of_eight();
    let first = node.bind("first", 1, "Ascend910-2");
    assert_eq!(node.admit(&first, [id(1)].into()), Ok([id(2)].into()));
    let second = node.bind("second", 1, "Ascend910-1");
    let why = "kubelet gave it the id Ascend910-1, which pod default/first has";
    assert_eq!(node.admit(&second, [id(1)].into()), Err(why.to_owned()));
}
