//! What others write on pods and in the device-info ConfigMap.

use npu_agent_fuzz::{json, run, text};
use npu_agent_model::{CORE_RESOURCE, Extent, Mode, Rule};
use proptest::sample::select;

use super::*;

type Strings = BTreeMap<String, String>;

fn strings<const N: usize>(keys: [&str; N], values: [String; N]) -> Strings {
    keys.map(str::to_owned).into_iter().zip(values).collect()
}

/// A refusal goes into an Event and the log.
fn check_message(why: &str) {
    assert!(why.len() < 1000 && !why.contains(char::is_control), "{why:?}");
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
        |(chosen, [written, time], more)| {
            let mut node = node_of_eight();
            node.snapshot.chips[2].reasons.push(reason(Cause::Lost, Impact::Evict, 0));
            let neighbour = node.bind("neighbour", 1, "Ascend910-3");
            node.admit(&neighbour, [id(3)].into()).unwrap();
            let name = node.bind("job", 2, &chosen);
            let pod = Arc::make_mut(node.pods.get_mut(&name).unwrap());
            let init = ResourceRequest {
                container: "init".into(),
                listed: false,
                ..pod.requests[0].clone()
            };
            pod.requests
                .extend(more.into_iter().map(|count| ResourceRequest { count, ..init.clone() }));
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
            let held =
                Admission { snapshot, resource: RESOURCE, listing, pods }.holdings(&pod).unwrap();
            pod.annotations.extend(pod_annotations::changes(&pod, &held, snapshot));
            let real =
                split(&pod.annotations[pod_annotations::REAL]).map(|name| DeviceId(name.into()));
            assert_eq!(BTreeSet::from_iter(real), chips);
            assert_eq!(pod_annotations::changes(&pod, &held, snapshot), Strings::new());
            true
        },
    );
}

#[test]
fn a_lease_is_for_what_the_pod_pays_for() {
    let rare =
        |sample: &'static str| prop_oneof![2 => Just(sample.to_owned()), 1 => text(&[sample])];
    let quota = ["Ascend910-1", "4", "1024", "elastic"].map(rare);
    let cores = text(&["0-vir04", "1-vir04_3c_ndvpp", "0,1"]);
    run(800, (select(&[Mode::Cores, Mode::SoftShares]), cores, quota), |(mode, cores, quota)| {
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
            chips.len() == lease.items.len()
                && chips.iter().all(|chip| snapshot.chip(chip).is_some())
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
    });
}

/// Separates chip 0.
fn with_a_separation(mut snapshot: Snapshot) -> Snapshot {
    let (code, level) = (FaultCode(0x80E0_1801), Level::ManuallySeparate);
    let cause = Cause::Escalation { code, level, rule: Rule::Frequency, why: String::new() };
    snapshot.chips[0].reasons.push(reason(cause, Impact::Evict, 5));
    snapshot
}

#[test]
fn a_chip_is_released_only_by_its_deletion_and_our_own_write_is_no_edit() {
    let snapshot = with_a_separation(server(3, |_| {}));
    let upgrade = json!([{
        "upgrade_time": 5, "fault_code": "80e01801",
        "fault_level": "ManuallySeparateNPU", "upgrade_type": "FaultFrequency",
    }]);
    let reasons = json!({"Ascend910-1": upgrade, "Ascend910-7": upgrade});
    let report = device_info::render(&snapshot, &Pods::new(), 7)["DeviceInfoCfg"].parse().unwrap();
    let list = text(&["Ascend910-0,Ascend910-1,Ascend910-7", "Ascend910-0", "1"]);
    let documents = [reasons, report, json!({"Ascend910-0": 5})].map(|sample| json(vec![sample]));
    run(400, (list, documents), |(list, [reasons, report, receipt])| {
        let keys = [separations::LIST, "UpgradeFaultReason", "DeviceInfoCfg"];
        let present = strings(keys, [list.clone(), reasons, report]);
        let edits = separations::edits(&present, Some(&receipt), &snapshot);
        for edit in &edits {
            match edit {
                OperatorEdit::Release(chip) => {
                    assert!(*chip == id(0) && receipt.contains(&chip.0));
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
    });
}
