//! The Ascend backend's vNPU calls, on the mock. A process can open only one machine.
#![allow(clippy::unwrap_used)]

use std::sync::Barrier;
use std::time::Duration;

use npu_hal::ascend::Options;
use npu_hal::{ErrorKind, Group, Slot};
use npu_hal_mock::{CATALOGUE, Effect, Machine, Trouble, open_backend};

#[test]
fn a_partition_is_made_listed_measured_and_destroyed() {
    let dir = tempfile::tempdir().unwrap();
    let yaml = CATALOGUE.iter().find(|(name, _)| *name == "atlas-300i-pro").unwrap().1;
    let machine = Machine::create(dir.path(), yaml).unwrap();
    let driver = open_backend(dir.path(), Options::default()).unwrap();
    let slot = Slot(1);
    let device = driver.describe(slot).unwrap();
    assert_eq!((device.physical.0, device.partition_numbers), (2, 132..148));
    assert!(device.modes.dynamic_partitions && device.modes.shares && !device.modes.soft_shares);

    for template in &device.templates {
        driver.make_partition(slot, 147, &template.name).unwrap();
        assert_eq!(driver.partitions(slot).unwrap()[0].template, *template);
        driver.destroy_partition(slot, 147).unwrap();
    }

    driver.make_partition(slot, 140, "vir04_3c_ndvpp").unwrap();
    machine.make_vnpu(2, "vir02", None).unwrap();
    let listed = driver.partitions(slot).unwrap();
    let ids: Vec<_> =
        listed.iter().map(|partition| (partition.id.0.as_str(), partition.group)).collect();
    assert_eq!(ids, [("Ascend310P-2c-132-2", 1), ("Ascend310P-4c.3cpu.ndvpp-140-2", 0)]);
    assert_eq!(listed[0].resource, "huawei.com/Ascend310P-2c");
    let access = &listed[0].access;
    let nodes: Vec<_> = access.nodes.iter().map(|node| node.container.to_str().unwrap()).collect();
    assert_eq!(
        nodes,
        ["/dev/davinci_manager", "/dev/hisi_hdc", "/dev/devmm_svm", "/dev/davinci132"]
    );
    let runtime = access.runtime.as_ref().unwrap();
    assert_eq!((runtime.number, &*runtime.env["ASCEND_RUNTIME_OPTIONS"]), (132, "VIRTUAL"));

    machine.use_vnpu(2, 132, true).unwrap();
    let busy = &driver.sample(slot, Group::Partitions).partitions[0];
    let readings = [busy.core_percent, busy.total_kib, busy.used_kib];
    assert_eq!((busy.number, readings), (132, [80.0, 6_291_456.0, 4_718_592.0].map(Some)));

    for refused in [132, 65535, 100] {
        driver.destroy_partition(slot, refused).unwrap_err();
    }
    for (number, template) in [(140, "vir01"), (u32::MAX, "vir01"), (133, "vir04")] {
        driver.make_partition(slot, number, template).unwrap_err();
    }
    assert_eq!(driver.make_partition(slot, 133, "vir16").unwrap_err().kind, ErrorKind::Unsupported);
    assert_eq!(driver.partitions(slot).unwrap(), listed);

    // The library's lock on its record of vNPUs does not keep one thread from another.
    machine.update(|state| state.latency = Duration::from_millis(50)).unwrap();
    let both_ready = Barrier::new(2);
    std::thread::scope(|scope| {
        for slot in [Slot(2), Slot(3)] {
            let driver = &driver;
            let number = driver.describe(slot).unwrap().partition_numbers.start;
            let both_ready = &both_ready;
            scope.spawn(move || {
                both_ready.wait();
                driver.make_partition(slot, number, "vir01").unwrap();
                driver.destroy_partition(slot, number).unwrap();
            });
        }
    });
    assert!(!machine.state().unwrap().vnpu_record_damaged);
    machine.mend(None).unwrap();

    // Without the driver's list, only the host's device nodes can say that a chip is whole.
    driver.describe(Slot(0)).unwrap();
    let call = Some("get_device_info".to_owned());
    machine.trouble(Trouble { chip: None, call, effect: Effect::Fail(-8002) }).unwrap();
    assert_eq!(driver.partitions(slot).unwrap_err().kind, ErrorKind::Denied);
    assert_eq!(driver.partitions(Slot(0)), Ok(Vec::new()));
}
