//! Another backend's device beside two chips.

use super::*;

/// It has the physical id of chip 0.
fn fpga(id: &str, address: &str) -> Device {
    let mut device = Device::default();
    (device.id, device.backend) = (DeviceId(id.to_owned()), BackendKind::Pci);
    device.identity.pci_address = Some(address.to_owned());
    device
}

fn bench() -> Bench {
    let (mut bench, device) = (Bench::with(2, |_| {}), fpga("fpga", "a"));
    let described = vec![device.id.clone()];
    bench.observe(Observation::Described(Box::new(device.clone())));
    bench.chips.push(Truth { device, ..Truth::default() });
    let discover = Discovery { driver: BackendKind::Pci, described, ..Discovery::default() };
    bench.observe(Observation::Discovery(discover)).run(1);
    bench
}

#[test]
fn a_number_names_the_chip_and_a_record_follows_no_other_device() {
    let mut bench = bench();
    bench.act(0, Action::Cordon { note: None }).unwrap();
    assert_eq!([0, 1, 2].map(|chip| bench.kinds(chip)), [vec!["cordon"], vec![], vec![]]);
    bench.observe(Observation::Described(Box::new(fpga("another", "b"))));
    assert_eq!(bench.decide().snapshot.chips.len(), 4);
}

#[test]
fn a_switch_alarm_passes_by_a_device_that_is_not_on_the_switch() {
    let mut bench = bench();
    bench.observe(super::fabric::alarms(0..1));
    assert_eq!([bench.kinds(0), bench.kinds(2)], [vec!["switch"], vec![]]);
}

#[test]
fn ports_are_judged_as_without_it() {
    let [alone, beside] = [Bench::with(2, |_| {}), bench()].map(|mut bench| {
        bench.chips[..2].iter_mut().for_each(|truth| truth.codes.push(super::fabric::PORT_DOWN));
        let reasons = bench.run(90).view(0).reasons;
        Vec::from_iter(reasons.iter().map(|reason| (reason.cause.coded(), reason.impact)))
    });
    assert!(alone.len() > 1, "{alone:?}");
    assert_eq!(alone, beside);
}
