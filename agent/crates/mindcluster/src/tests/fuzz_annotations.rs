//! What others write on pods, on the node and in the device-info ConfigMap.

use npu_agent_fuzz::{choose, json, lossy, run, target, text};
use npu_agent_model::{CORE_RESOURCE, Extent, Mode, Rule};
use proptest::sample::select;

use super::*;
use crate::separations::Owners;
use crate::{level_list, recover_labels};

type Strings = BTreeMap<String, String>;

fn strings<const N: usize>(keys: [&str; N], values: [String; N]) -> Strings {
    keys.map(str::to_owned).into_iter().zip(values).collect()
}

/// A refusal goes into an Event and the log.
fn check_message(why: &str) {
    assert!(why.len() < 1000 && !why.contains(char::is_control), "{why:?}");
}

/// Admits a pod that asks for two chips, and whose init containers ask for `more`. Returns whether it
/// got them.
fn check_chips([chosen, written, time]: [String; 3], more: Vec<usize>) -> bool {
    let mut node = node_of_eight();
    node.snapshot.chips[2].reasons.push(reason(Cause::Lost, Impact::Evict, 0));
    let neighbour = node.bind("neighbour", 1, "Ascend910-3");
    node.admit(&neighbour, [id(3)].into()).unwrap();
    let name = node.bind("job", 2, &chosen);
    let pod = Arc::make_mut(node.pods.get_mut(&name).unwrap());
    let init =
        ResourceRequest { container: "init".into(), listed: false, ..pod.requests[0].clone() };
    pod.requests.extend(more.into_iter().map(|count| ResourceRequest { count, ..init.clone() }));
    let configuration = "ascend.kubectl.kubernetes.io/ascend-910-configuration";
    let keys = [pod_annotations::REAL, configuration, npu_agent_model::PREDICATE_TIME];
    pod.annotations.extend(strings(keys, [written.clone(), written, time]));

    let admitted = node.admit(&name, [id(6), id(7)].into());
    let Ok(chips) = admitted.inspect_err(|why| check_message(why)) else { return false };
    assert!(chips.len() == 2 && !chips.contains(&id(2)) && !chips.contains(&id(3)));
    let named = |chip: &DeviceId| chosen.to_lowercase().contains(&chip.0.to_lowercase());
    assert!(chosen.trim().is_empty() || chips.iter().all(named));

    let Node { snapshot, listing, pods } = &node;
    let mut pod = Pod::clone(&pods[&name]);
    let held = Admission { snapshot, resource: RESOURCE, listing, pods }.holdings(&pod).unwrap();
    pod.annotations.extend(pod_annotations::changes(&pod, &held, snapshot));
    let real = split(&pod.annotations[pod_annotations::REAL]).map(|name| DeviceId(name.into()));
    assert_eq!(BTreeSet::from_iter(real), chips);
    assert_eq!(pod_annotations::changes(&pod, &held, snapshot), Strings::new());
    true
}

#[test]
fn a_pod_gets_only_fit_free_chips_that_it_names_and_is_then_told_so_once() {
    let chosen = text(&["Ascend910-0,Ascend910-1", "ascend910-5, Ascend910-4", ""]);
    let written = text(&["Ascend910-1,Ascend910-0", r#"{"devices":[{"device_ip":"-1"}]}"#]);
    let more = prop::collection::vec(select(&[1, i64::MAX as usize]), 0..4);
    let more = prop_oneof![4 => Just(Vec::new()), 1 => more];
    run(
        500,
        (chosen, [written.boxed(), text(&["1"]).boxed()], more),
        |(chosen, [written, time], more)| check_chips([chosen, written, time], more),
    );
}

/// Returns whether a pod that asks for four units gets a lease.
fn check_lease(mode: Mode, cores: String, quota: [String; 4]) -> bool {
    let mut snapshot = server(3, |device| device.identity.splittable_cores = Some(2));
    snapshot.mode = mode;
    let keys = ["aicoreQuota", "hbmQuota", "policy"];
    let [percent, memory, policy] =
        keys.map(|key| format!("huawei.com/scheduler.softShareDev.{key}"));
    let mut annotations = strings([RESOURCE, &percent, &memory, &policy], quota);
    annotations.insert(CORE_RESOURCE.to_owned(), cores);
    let pod = Pod { annotations, ..Pod::default() };
    let (listing, pods) = &Default::default();
    let admission = Admission { snapshot: &snapshot, resource: RESOURCE, listing, pods };
    let leased = admission.lease_for(&pod, &BTreeSet::new(), 4);
    let Ok((lease, quota)) =
        leased.inspect_err(|refusal| check_message(&refusal.words(mode, &pod)))
    else {
        return false;
    };
    let chips = BTreeSet::from_iter(lease.items.iter().map(|item| &item.chip));
    assert!(
        chips.len() == lease.items.len() && chips.iter().all(|chip| snapshot.chip(chip).is_some())
    );
    match &Vec::from_iter(lease.items.iter().map(|item| &item.extent))[..] {
        [Extent::Whole, Extent::Whole] => {}
        [Extent::Partition { template }] => {
            assert!(template.split('_').next().unwrap().ends_with('4'));
        }
        [Extent::Share { percent: 4, memory_mib: 1.. }] => {
            assert_eq!(quota.unwrap().file(1, 0, "die").lines().count(), 6);
        }
        other => panic!("{other:?}"),
    }
    true
}

#[test]
fn a_lease_is_for_what_the_pod_pays_for() {
    let rare =
        |sample: &'static str| prop_oneof![2 => Just(sample.to_owned()), 1 => text(&[sample])];
    let quota = ["Ascend910-1", "4", "1024", "elastic"].map(rare);
    let cores = text(&["0-vir04", "1-vir04_3c_ndvpp", "0,1"]);
    run(800, (select(&[Mode::Cores, Mode::SoftShares]), cores, quota), |(mode, cores, quota)| {
        check_lease(mode, cores, quota)
    });
}

/// Separates chip 0.
fn with_a_separation(mut snapshot: Snapshot) -> Snapshot {
    let (code, level) = (FaultCode(0x80E0_1801), Level::ManuallySeparate);
    let cause = Cause::Escalation { code, level, rule: Rule::Frequency, why: String::new() };
    snapshot.chips[0].reasons.push(reason(cause, Impact::Evict, 5));
    snapshot
}

/// Valid values of the upgrades, the report and the receipt.
fn config_map_documents() -> [Value; 3] {
    let snapshot = with_a_separation(server(3, |_| {}));
    let upgrade = json!([{
        "upgrade_time": 5, "fault_code": "80e01801",
        "fault_level": "ManuallySeparateNPU", "upgrade_type": "FaultFrequency",
    }]);
    let reasons = json!({"Ascend910-1": upgrade, "Ascend910-7": upgrade});
    let report = device_info::render(&snapshot, &Pods::new(), 7)["DeviceInfoCfg"].parse().unwrap();
    [reasons, report, json!({"Ascend910-0": 5})]
}

/// Returns whether the ConfigMap holds an edit.
fn check_config_map(list: String, [reasons, report, receipt]: [String; 3]) -> bool {
    let snapshot = with_a_separation(server(3, |_| {}));
    let keys = [separations::LIST, "UpgradeFaultReason", "DeviceInfoCfg"];
    let present = strings(keys, [list.clone(), reasons, report]);
    let edits = separations::edits(&present, Some(&receipt), &snapshot);
    for edit in &edits {
        match edit {
            OperatorEdit::Release(chip) => {
                let written: Value = serde_json::from_str(&receipt).unwrap();
                assert!(*chip == id(0) && written[&chip.0] == 5);
                assert!(list.split(',').all(|name| name != chip.0));
            }
            OperatorEdit::Adopt { chip, .. } => assert!([id(1), id(2)].contains(chip)),
            other => panic!("{other:?}"),
        }
    }
    let write = |present: &Strings, receipt: &String| {
        let time = Report::read(present).map_or(0, |report| report.device_info.update_time);
        let mut data = device_info::render(&snapshot, &Pods::new(), time);
        separations::carry_forward(present, Some(receipt), &snapshot, &mut data);
        data
    };
    let written = write(&present, &receipt);
    let receipt = separations::receipt(&snapshot);
    assert_eq!(separations::edits(&written, Some(&receipt), &snapshot), []);
    assert_eq!(write(&written, &receipt), written);
    !edits.is_empty()
}

#[test]
fn a_chip_is_released_only_by_its_deletion_and_our_own_write_is_no_edit() {
    let list = text(&["Ascend910-0,Ascend910-1,Ascend910-7", "Ascend910-0", "1"]);
    let documents = config_map_documents().map(|sample| json(vec![sample]));
    run(400, (list, documents), |(list, documents)| check_config_map(list, documents));
}

/// Each separation either goes to the chip that earned it or stays in the list.
fn check_owners(list: &str, reasons: &str, owners: &String) {
    let Some(owners) = Owners::read(Some(owners)) else { return };
    let mut data =
        strings([separations::LIST, "UpgradeFaultReason"], [list, reasons].map(str::to_owned));
    let edits = owners.take_edits(&mut data);
    for name in split(list) {
        let is_adopted = edits.iter().any(|edit| {
            matches!(edit, OperatorEdit::Adopt { chip, die_id: Some(_), level: Level::ManuallySeparate, .. }
                if chip.0.eq_ignore_ascii_case(name))
        });
        assert_ne!(is_adopted, split(&data[separations::LIST]).any(|kept| kept == name), "{name}");
    }
}

/// One write settles a 950's annotations, and no label releases a chip that is not waiting. Returns
/// whether the node had a valid list of chips.
fn check_node([base, resets, label, written]: [String; 4]) -> bool {
    let mut snapshot = with_a_separation(super_pod_of_950s());
    for chip in &snapshot.chips {
        snapshot.host_links.insert(chip.device.id.clone(), Default::default());
    }
    let write = |present: &Strings| -> Strings {
        let mut wanted = node_metadata::annotations(&snapshot, present, true);
        level_list::add_to(&mut wanted, &snapshot, "192.0.2.1");
        wanted.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    };
    let was_valid = serde_json::from_str::<BTreeMap<String, Value>>(&base).is_ok();
    let annotations = write(&strings(["baseDeviceInfos", "ResetInfo"], [base, resets]));
    assert_eq!(write(&annotations), annotations);
    // Volcano crashes on a chip that is missing from this annotation.
    let base: Value = serde_json::from_str(&annotations["baseDeviceInfos"]).unwrap();
    assert!(snapshot.chips.iter().all(|chip| base[&chip.device.id.0]["IP"].is_string()));

    let labels = strings(["huawei.com/npu-Recover"], [label]);
    let written = serde_json::from_str(&written).unwrap_or_default();
    for edit in recover_labels::edits(&labels, &written, &snapshot) {
        assert!(matches!(edit, OperatorEdit::Awaiting { held: true, .. }), "{edit:?}");
    }
    was_valid
}

#[test]
fn fractions_in_an_annotation_are_written_back_unchanged() {
    let fractions = Vec::from_iter((-300..300).map(|power| 10_f64.powi(power) / 7.0));
    let base = json!({"npu-0": {"theirs": fractions}}).to_string();
    let resets = json!({"ManualResetDevs": [{"PhyID": 0, "theirs": fractions}]}).to_string();
    assert!(check_node([base, resets, String::new(), String::new()]));
}

const CHIPS: u8 = 0;
const CORES: u8 = 1;
const SOFT_SHARE: u8 = 2;
const CONFIG_MAP: u8 = 3;
const NODE: u8 = 4;

fn seeds() -> Vec<Vec<u8>> {
    let [reasons, report, receipt] = config_map_documents().map(|sample| sample.to_string());
    let owners = r#"{"simulated":false,"chips":{"Ascend910-1":"D1"}}"#;
    let entry = json!({"IP": "192.0.2.1", "SuperDeviceID": 1, "levelList": [{"level": 0}]});
    let base = json!({"npu-0": entry, "npu-1": entry}).to_string();
    let resets = r#"{"ThirdPartyResetDevs":[{"PhyID":0}],"ManualResetDevs":[{"PhyID":0}]}"#;
    let configuration = r#"{"devices":[{"device_ip":"-1"}]}"#;
    let seeds = [
        (CHIPS, ["Ascend910-0,Ascend910-1", "Ascend910-1,Ascend910-0", "1", "", ""]),
        (CHIPS, ["ascend910-5, Ascend910-4", configuration, "1", "", ""]),
        (CORES, ["1-vir04_3c_ndvpp", "", "", "", ""]),
        (CORES, ["0,1", "", "", "", ""]),
        (SOFT_SHARE, ["", "Ascend910-1", "4", "1024", "elastic"]),
        (CONFIG_MAP, ["Ascend910-1,Ascend910-7", &reasons, &report, &receipt, owners]),
        (NODE, [&base, resets, "0.1", r#"{"huawei.com/npu-Recover":{"1":5}}"#, ""]),
    ];
    let seed = |(kind, values): (u8, [&str; 5])| {
        npu_agent_fuzz::join(&[npu_agent_fuzz::join(&values), vec![kind]])
    };
    seeds.map(seed).into()
}

#[test]
fn fuzz_target() {
    target(300, seeds(), |[values @ .., choices]: [&[u8]; 6]| {
        let [first, second, third, fourth, fifth] = values.map(lossy);
        match choose(choices, 0, &[CHIPS, CORES, SOFT_SHARE, CONFIG_MAP, NODE]) {
            CHIPS => check_chips([first, second, third], Vec::new()),
            CORES => check_lease(Mode::Cores, first, [second, third, fourth, fifth]),
            SOFT_SHARE => check_lease(Mode::SoftShares, first, [second, third, fourth, fifth]),
            CONFIG_MAP => {
                check_owners(&first, &second, &fifth);
                check_config_map(first, [second, third, fourth])
            }
            _ => check_node([first, second, third, fourth]),
        }
    });
}
