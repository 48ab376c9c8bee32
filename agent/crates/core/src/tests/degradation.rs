//! Worn memory and bad links.

use npu_hal::Quantity::{
    FecCorrected, FecUncorrected, HccsCrcErrors, HccsLanes, LinkDowns, LinkUp, PcieGigatransfers,
    PcieLanes, PcieMaxGigatransfers, PcieMaxLanes, PcieSlotMaxGigatransfers, PcieSlotMaxLanes,
};
use npu_hal::{EccCounter, EccRecord, Memory, PcieLinkError, Quantity};

use super::degradation_bench::{MINUTE, NO_KINDS, Rig};
use super::*;

const RETIRED: Quantity = Quantity::Ecc(Memory::Hbm, EccCounter::DoubleBitPagesRetired);

fn sign(rig: &mut Rig) -> Degradation {
    let Cause::Degraded { sign, .. } = rig.reason().cause else { unreachable!() };
    sign
}

/// Gives the chip one multi-bit error in each of these banks of one channel.
fn errors_in_banks(rig: &mut Rig, banks: &[u32]) {
    let record = |(address, bank): (u64, &u32)| {
        let mut record = EccRecord::default();
        (record.multi_bit, record.address, record.sid_and_bank) = (true, address, *bank);
        record
    };
    let records = (0..).zip(banks).map(record).collect();
    rig.samples.entry(Group::EccRecords).or_default().ecc_records = Some(records);
    rig.set(Group::Ecc, RETIRED, banks.len() as f64);
}

#[test]
fn memory_is_worn_from_16_retired_pages_and_being_worn_out_at_64_is_news() {
    let mut rig = Rig::new();
    rig.set(Group::Ecc, RETIRED, 15.0).stays_well(2 * MINUTE);
    rig.set(Group::Ecc, RETIRED, 16.0).play(MINUTE);
    assert_eq!(rig.evidence(), "16 retired pages; the memory is worn out at 64");
    rig.bench.act(0, Action::Release).unwrap();
    assert_eq!(sign(&mut rig), Degradation::MemoryWorn);

    let before = rig.bench.decide().snapshot;
    let after = rig.set(Group::Ecc, RETIRED, 64.0).play(MINUTE).bench.decide().snapshot;
    assert_eq!(sign(&mut rig), Degradation::MemoryWornOut);
    let changes = crate::transitions::between(&before, &after);
    assert!(matches!(
        changes[..],
        [Transition::ReasonEnded { .. }, Transition::ReasonBegan { .. }]
    ));
}

#[test]
fn errors_that_cluster_wear_the_memory_out_early_and_a_restart_does_not_undo_that() {
    let mut rig = Rig::new();
    errors_in_banks(&mut rig, &[1, 2, 3, 3]);
    rig.stays_well(MINUTE);
    errors_in_banks(&mut rig, &[1; 17]);
    assert!(rig.play(MINUTE).evidence().ends_with("one bank has multi-bit errors at 17 addresses"));
    errors_in_banks(&mut rig, &[1, 2, 3, 4]);
    assert!(rig.play(MINUTE).evidence().ends_with("4 banks of one channel have multi-bit errors"));

    rig.bench.restart();
    rig.samples.remove(&Group::EccRecords);
    assert_eq!(sign(rig.play(MINUTE)), Degradation::MemoryWornOut);
}

#[test]
fn ddr_is_judged_by_its_pages_and_not_by_the_banks_of_hbm() {
    let mut rig = Rig::new();
    errors_in_banks(&mut rig, &[1, 2, 3, 4]);
    rig.samples.remove(&Group::Ecc);
    let retired = Quantity::Ecc(Memory::Ddr, EccCounter::DoubleBitPagesRetired);
    rig.set(Group::Ecc, retired, 4.0).stays_well(2 * MINUTE);
    assert_eq!(sign(rig.set(Group::Ecc, retired, 16.0).play(MINUTE)), Degradation::MemoryWorn);
}

#[test]
fn a_link_without_lanes_is_degraded_only_if_it_has_worked_even_before_a_restart() {
    let mut rig = Rig::new();
    rig.link(HccsLanes(1), 4.0).link(HccsLanes(2), 0.0).stays_well(3 * MINUTE);
    rig.link(HccsLanes(1), 0.0).stays_well(MINUTE).play(MINUTE);
    rig.bench.tick().restart();
    assert_eq!(rig.play(5 * MINUTE).evidence(), "HCCS link 1 has 0 of 4 lanes");
    assert_eq!(rig.link(HccsLanes(1), 4.0).play(2 * MINUTE).kinds(), ["link-degraded"]);
    assert_eq!(rig.play(MINUTE).kinds(), NO_KINDS);
}

#[test]
fn links_are_not_judged_while_the_chip_at_either_end_is_away() {
    for away in [0, 1] {
        let mut rig = Rig::new();
        rig.link(HccsLanes(1), 4.0).play(MINUTE).link(HccsLanes(1), 0.0);
        rig.growth = vec![(HccsCrcErrors(1), 1000.0)];
        rig.bench.chips[away].gone = true;
        rig.stays_well(5 * MINUTE).bench.chips[away].gone = false;
        rig.stays_well(MINUTE);
        assert_eq!(rig.play(3 * MINUTE).kinds(), ["link-degraded"]);
    }
}

#[test]
fn errors_count_in_three_readings_over_the_limit_and_end_after_a_quiet_window() {
    for (counter, limit, evidence) in [
        (HccsCrcErrors(2), 100.0, "HCCS link 2 had 303 CRC errors within 11m"),
        (FecUncorrected(None), 10.0, "the network port had 33 uncorrectable codewords within 11m"),
        (
            Quantity::PcieLinkErrors(PcieLinkError::Retry),
            100.0,
            "the PCIe link had 303 retries within 11m",
        ),
    ] {
        let mut rig = Rig::new();
        rig.link(counter, 1e9).growth = vec![(counter, limit), (FecCorrected(None), 1e9)];
        rig.stays_well(5 * MINUTE).growth = vec![(counter, limit + 1.0)];
        assert_eq!(rig.stays_well(2 * MINUTE).play(MINUTE).evidence(), evidence);
        rig.growth.clear();
        assert_eq!(rig.play(11 * MINUTE).kinds().len(), 1);
        assert_eq!(rig.play(MINUTE).kinds(), NO_KINDS);
    }
}

#[test]
fn each_port_is_judged_by_its_own_errors() {
    let mut rig = Rig::new();
    let ports = [4, 5, 6].map(|port| FecUncorrected(Some((1, port))));
    for port in ports {
        rig.link(port, 0.0);
    }
    rig.play(MINUTE);
    for port in ports {
        rig.link(port, 500.0).stays_well(MINUTE);
    }
    rig.growth = vec![(ports[0], 20.0)];
    assert_eq!(
        rig.play(2 * MINUTE).evidence(),
        "port 4 of die 1 had 540 uncorrectable codewords within 11m"
    );
}

#[test]
fn a_link_with_errors_is_not_cured_by_going_down() {
    let mut rig = Rig::new();
    rig.growth = vec![(FecUncorrected(None), 1000.0)];
    let began = rig.play(4 * MINUTE).reason().since;
    rig.set(Group::Network, LinkUp, 0.0).play(2 * MINUTE);
    assert_eq!(rig.set(Group::Network, LinkUp, 1.0).play(5 * MINUTE).reason().since, began);
    assert_eq!(rig.set(Group::Network, LinkUp, 0.0).play(13 * MINUTE).kinds(), NO_KINDS);
}

#[test]
fn a_link_with_errors_is_not_cured_by_a_neighbours_boot() {
    let mut rig = Rig::new();
    rig.growth = vec![(HccsCrcErrors(1), 1000.0)];
    let began = rig.play(4 * MINUTE).reason().since;
    rig.bench.chips[1].gone = true;
    rig.play(2 * MINUTE).bench.chips[1].gone = false;
    assert_eq!(rig.play(6 * MINUTE).reason().since, began);
}

#[test]
fn errors_on_both_kinds_of_link_do_not_make_the_reason_alternate() {
    let mut rig = Rig::new();
    rig.growth = vec![(FecUncorrected(None), 1000.0), (HccsCrcErrors(1), 1000.0)];
    rig.play(4 * MINUTE).growth.pop();
    assert_eq!(sign(rig.play(2 * MINUTE)), Degradation::FabricLink);
    assert_eq!(sign(rig.play(11 * MINUTE)), Degradation::NetworkLink);
}

#[test]
fn a_port_without_a_cable_or_an_address_may_count_noise() {
    let mut rig = Rig::new();
    rig.bench.chips[0].codes = vec![LINK_DOWN];
    rig.growth = vec![(FecUncorrected(None), 1e6)];
    rig.stays_well(6 * MINUTE);
}

#[test]
fn a_counter_that_falls_or_is_read_after_a_gap_counts_nothing() {
    let mut rig = Rig::new();
    let counters = [HccsCrcErrors(1), FecUncorrected(None), LinkDowns];
    let set = |rig: &mut Rig, count: f64| {
        for counter in counters {
            rig.link(counter, count);
        }
    };
    for count in [4e9, 3e6, 2e3, 0.0] {
        set(&mut rig, count);
        rig.stays_well(MINUTE);
    }
    for count in [1e3, 2e3, 3e3, 4e3] {
        set(rig.gap(2 * MINUTE), count);
        rig.stays_well(MINUTE);
    }
}

#[test]
fn eight_short_outages_are_flapping_whichever_source_sees_them_and_each_counts_once() {
    for (events, polls, counter) in
        [(true, false, false), (false, true, false), (false, false, true), (true, true, true)]
    {
        let mut rig = Rig::new();
        rig.link(LinkDowns, 1.0).play(MINUTE);
        for drop in 1..=8 {
            for (assertion, codes) in
                [(Assertion::Raised, vec![LINK_DOWN]), (Assertion::Recovered, vec![])]
            {
                if events {
                    rig.bench.event(LINK_DOWN, assertion, Severity::Major);
                }
                if polls {
                    rig.bench.chips[0].codes = codes;
                }
                rig.play(5);
            }
            if counter {
                rig.link(LinkDowns, f64::from(1 + drop));
            }
            assert!(drop >= 5 || rig.kinds().is_empty());
        }
        assert_eq!(rig.play(90).evidence(), "the network link dropped 8 times within 15m");
        assert_eq!(rig.bench.kinds(0), ["link-flapping"]);
        assert_eq!(rig.play(13 * MINUTE).kinds(), ["link-flapping"]);
        assert_eq!(rig.play(2 * MINUTE).kinds(), NO_KINDS);
    }
}

#[test]
fn a_950s_ports_flap_under_their_own_codes() {
    for (code, link) in [(0x8107_8607, "the network link"), (0x81B1_8603, "a port to other chips")]
    {
        for by_event in [true, false] {
            let mut rig = Rig::new();
            for _ in 0..5 {
                if by_event {
                    rig.bench.event(code, Assertion::Raised, Severity::Major);
                    rig.bench.event(code, Assertion::Recovered, Severity::Major);
                } else {
                    rig.bench.chips[0].codes = vec![code];
                }
                rig.play(5).bench.chips[0].codes.clear();
                rig.play(5);
            }
            assert_eq!(rig.evidence(), format!("{link} dropped 5 times within 15m"));
        }
    }
}

#[test]
fn a_port_without_a_cable_and_a_link_that_drops_now_and_then_are_not_flapping() {
    let mut rig = Rig::new();
    for _ in 0..8 {
        rig.bench.blip(0, LINK_DOWN);
        rig.stays_well(4 * MINUTE);
    }
    let mut rig = Rig::new();
    rig.bench.chips[0].codes = vec![LINK_DOWN];
    rig.set(Group::Network, LinkUp, 0.0).light(&[0.0; 4]);
    rig.growth = vec![(FecUncorrected(None), 1e6)];
    rig.stays_well(20 * MINUTE);
}

#[test]
fn pcie_is_judged_against_the_lesser_of_card_and_slot_and_its_speed_only_under_load() {
    let mut rig = Rig::new();
    rig.link(PcieLanes, 8.0).link(PcieMaxLanes, 16.0).stays_well(3 * MINUTE);
    rig.link(PcieSlotMaxLanes, 8.0).stays_well(3 * MINUTE);
    rig.link(PcieMaxGigatransfers, 32.0).link(PcieSlotMaxGigatransfers, 16.0);
    rig.link(PcieGigatransfers, 2.5).idle().stays_well(3 * MINUTE);
    rig.work(90.0, 1800.0, &[]).link(PcieLanes, 4.0).stays_well(MINUTE).play(MINUTE);
    assert_eq!(rig.evidence(), "the PCIe link has 4 of 8 lanes and 2.5 of 16 GT/s under load");
    assert_eq!(rig.idle().link(PcieLanes, 8.0).play(20 * MINUTE).kinds(), ["pcie-degraded"]);
    assert_eq!(rig.link(PcieGigatransfers, 16.0).play(3 * MINUTE).kinds(), NO_KINDS);
}

#[test]
fn weak_light_ends_only_well_inside_the_modules_limit() {
    let mut rig = Rig::new();
    rig.light(&[0.21; 4]);
    rig.stays_well(3 * MINUTE).light(&[0.19; 4]);
    assert_eq!(
        rig.stays_well(MINUTE).play(MINUTE).evidence(),
        "the optical module receives -7.2 dBm on its weakest lane, and the lower limit is -7.0"
    );
    rig.light(&[0.21; 4]);
    assert_eq!(rig.play(20 * MINUTE).kinds(), ["optics"]);
    rig.light(&[0.3; 4]);
    assert_eq!(rig.play(3 * MINUTE).kinds(), NO_KINDS);
}

#[test]
fn a_lane_that_is_dark_both_ways_is_unused_while_the_link_is_up() {
    let two_lanes = [1.0, 1.0, 0.0, 0.0];
    let mut rig = Rig::new();
    rig.set(Group::Network, LinkUp, 1.0);
    for lanes in [[0.0; 4], two_lanes] {
        rig.light(&lanes).sent.milliwatts = lanes.to_vec();
        rig.stays_well(3 * MINUTE);
    }
    rig.light(&two_lanes).sent.milliwatts = vec![1.0; 4];
    assert!(rig.play(3 * MINUTE).evidence().contains("receives -40.0 dBm"));
}

#[test]
fn a_dark_lane_of_a_950_names_its_port_and_a_port_without_a_fibre_is_not_judged() {
    let mut rig = Rig::new();
    rig.light(&[0.0; 4]).port = Some((1, 8));
    rig.stays_well(3 * MINUTE).light(&[1.0, 0.0]).port = Some((1, 8));
    let evidence = rig.play(2 * MINUTE).evidence();
    assert!(evidence.starts_with("the module on port 8 of die 1 receives -40.0"), "{evidence}");
}

#[test]
fn each_optical_limit_applies_with_or_without_the_modules_own() {
    type Change = fn(&mut npu_hal::OpticalModule);
    let cases: [(&[f64], Change, &str); 5] = [
        (&[0.05], |module| module.received.low = None, "lower limit is -10.0"),
        (&[6.0], |_| {}, "7.8 dBm on its strongest lane"),
        (&[1.0, 0.4], |_| {}, "4.0 dB less on one lane"),
        (&[1.0], |module| module.snr_decibels = vec![0.0, 17.0], "ratio of 17.0 dB"),
        (&[1.0], |module| module.sent.milliwatts = vec![0.0], "sends -40.0 dBm"),
    ];
    for (milliwatts, change, words) in cases {
        let mut rig = Rig::new();
        change(rig.light(milliwatts));
        let evidence = rig.play(2 * MINUTE).evidence();
        assert!(evidence.contains(words), "{evidence}");
    }
}
