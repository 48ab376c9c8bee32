//! The series of the vendor's NPU Exporter, with its names, labels and units. All are gauges.

use std::collections::BTreeSet;

use npu_hal::EccCounter::*;
use npu_hal::Memory::{Ddr, Hbm};
use npu_hal::Quantity::{self, *};

use super::page::{Labels, Page};
use crate::core::{Answer, Cause, ChipView, DriverState, Impact, Snapshot, WayOut};
use crate::readings::Fresh;

const MAX_ERROR_CODES: usize = 10;

#[rustfmt::skip]
const READINGS: &[(Quantity, &str, &str)] = &[
    (CorePercent, "npu_chip_info_utilization", "AI Core load, in percent"),
    (VectorPercent, "npu_chip_info_vector_utilization", "Vector unit load, in percent"),
    (CubePercent, "npu_chip_info_cube_utilization", "Cube unit load, in percent"),
    (OverallPercent, "npu_chip_info_overall_utilization", "Whole-chip load, in percent"),
    (Celsius, "npu_chip_info_temperature", "Chip temperature, in degrees Celsius"),
    (Watts, "npu_chip_info_power", "Power draw, in watts; on 310P the whole card's"),
    (Volts, "npu_chip_info_voltage", "Supply, in volts"),
    (CoreMegahertz, "npu_chip_info_aicore_current_freq", "AI Core clock, in MHz"),
    (TotalMebibytes(Ddr), "npu_chip_info_total_memory", "DDR size, in MiB"),
    (UsedMebibytes(Ddr), "npu_chip_info_used_memory", "DDR in use, in MiB"),
    (TotalMebibytes(Hbm), "npu_chip_info_hbm_total_memory", "HBM size, in MiB"),
    (UsedMebibytes(Hbm), "npu_chip_info_hbm_used_memory", "HBM in use, in MiB"),
    (HbmUsedPercent, "npu_chip_info_hbm_utilization", "HBM in use, in percent"),
    (HbmBandwidthPercent, "npu_chip_info_hbm_bandwidth_utilization", "HBM bandwidth in use, in percent"),
    (HbmCelsius, "npu_chip_info_hbm_temperature", "HBM temperature, in degrees Celsius"),
    (Ecc(Hbm, Enabled), "npu_chip_info_hbm_ecc_enable_flag", "1 when HBM ECC is on"),
    (Ecc(Hbm, SingleBit), "npu_chip_info_hbm_ecc_single_bit_error_cnt", "1-bit HBM errors since boot"),
    (Ecc(Hbm, DoubleBit), "npu_chip_info_hbm_ecc_double_bit_error_cnt", "Multi-bit HBM errors since boot"),
    (Ecc(Hbm, LifetimeSingleBit), "npu_chip_info_hbm_ecc_total_single_bit_error_cnt", "1-bit HBM errors since manufacture"),
    (Ecc(Hbm, LifetimeDoubleBit), "npu_chip_info_hbm_ecc_total_double_bit_error_cnt", "Multi-bit HBM errors since manufacture"),
    (Ecc(Hbm, SingleBitPagesRetired), "npu_chip_info_hbm_ecc_single_bit_isolated_pages_cnt", "HBM pages retired after 1-bit errors"),
    (Ecc(Hbm, DoubleBitPagesRetired), "npu_chip_info_hbm_ecc_double_bit_isolated_pages_cnt", "HBM pages retired after multi-bit errors"),
];

/// The vendor's 1, 0 or -1. It is never 1 while kubelet is told of a fault.
fn health_status(chip: &ChipView) -> i8 {
    let faulted =
        chip.reasons.iter().any(|it| it.cause.graded().is_some() && it.impact > Impact::Report);
    match chip.answer {
        Answer::Unknown => -1,
        Answer::Well if !faulted => 1,
        Answer::Well | Answer::Alarm(_) => 0,
    }
}

pub fn node(page: &mut Page, snapshot: &Snapshot) {
    let version = ("exporterVersion", env!("CARGO_PKG_VERSION"));
    page.gauge("npu_exporter_version_info", "The agent's version", &[version], 1.0);
    if let Some(driver) = &snapshot.driver_version {
        page.gauge(
            "node_base_info",
            "Driver and agent versions",
            &[("driverVersion", driver), version],
            1.0,
        );
    }
    // A driver that has not opened is not a node with no chips.
    if snapshot.chips.is_empty() && snapshot.driver != DriverState::Open {
        return;
    }
    page.gauge("machine_npu_nums", "Chips on the node", &[], snapshot.chips.len() as f64);
    let cards: BTreeSet<_> =
        snapshot.chips.iter().filter_map(|it| Some(it.device.card?.card)).collect();
    if !cards.is_empty() {
        page.gauge("machine_card_nums", "Cards on the node", &[], cards.len() as f64);
    }
    for (status, name, help) in [
        (1, "machine_healthy_npu_nums", "Chips whose health status is 1"),
        (0, "machine_unhealthy_npu_nums", "Chips whose health status is 0"),
        (-1, "machine_unknown_npu_nums", "Chips whose health status is -1"),
    ] {
        let count = snapshot.chips.iter().filter(|chip| health_status(chip) == status).count();
        page.gauge(name, help, &[], count as f64);
    }
}

pub fn chip(page: &mut Page, chip: &ChipView, fresh: &Fresh) {
    let (identity, holder) = (&chip.device.identity, chip.holder.as_ref());
    let id = chip.device.physical.to_string();
    let bus = identity.pci_address.as_deref().unwrap_or_default().to_uppercase();
    let mut labels = [
        ("container_name", holder.map_or("", |it| &it.container)),
        ("id", &id),
        ("model_name", &identity.model),
        ("namespace", holder.map_or("", |it| &it.namespace)),
        ("pcie_bus_info", &bus),
        ("pod_name", holder.map_or("", |it| &it.pod)),
        ("vdie_id", identity.uuid.as_deref().unwrap_or_default()),
    ];
    health(page, chip, &labels);
    for (quantity, name, help) in READINGS {
        if let Some(value) = fresh.get(*quantity) {
            page.gauge(*name, help, &labels, value);
        }
    }
    if let Some(processes) = fresh.processes() {
        page.gauge(
            "npu_chip_info_process_info_num",
            "Processes on the chip",
            &labels,
            processes.len() as f64,
        );
    }
    let with = |extra| [&labels[..], &[extra]].concat();
    let serial = identity.serial_number.as_deref().unwrap_or("NA");
    page.gauge(
        "npu_chip_info_serial_number",
        "The card's serial number",
        &with(("serial_number", serial)),
        1.0,
    );
    if let Some(product) = &identity.product {
        page.gauge(
            "npu_chip_info_product_type",
            "The card's product name",
            &with(("product_type", product)),
            1.0,
        );
    }
    labels[2].0 = "name";
    page.gauge("npu_chip_info_name", "The chip's model", &labels, 1.0);
}

fn health(page: &mut Page, chip: &ChipView, labels: &Labels) {
    let help = "1 if the driver reports no alarm, 0 if it does, -1 if health cannot be read";
    page.gauge("npu_chip_info_health_status", help, labels, health_status(chip).into());
    if chip.answer == Answer::Unknown {
        return;
    }
    let active = chip
        .reasons
        .iter()
        .filter(|it| matches!(it.cause, Cause::Fault { .. }) && it.way_out == WayOut::Clears);
    for (rank, (code, _)) in
        active.filter_map(|it| it.cause.graded()).take(MAX_ERROR_CODES).enumerate()
    {
        let suffix = if rank == 0 { String::new() } else { format!("_{rank}") };
        let name = format!("npu_chip_info_error_code{suffix}");
        page.gauge(name, "An active fault code, as a number; worst first", labels, code.0 as f64);
    }
}
