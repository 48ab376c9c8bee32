//! The files that show a chip's links: PCIe in sysfs, and what `hccn_tool` prints.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use crate::host::{root_of, write_file};
use crate::link_state::{LinkDamage, LinkState};
use crate::spec::{Family, Spec};
use crate::state::{ChipState, State};

const LANES: [u8; 4] = [0, 1, 2, 3];

/// All of the state that these files depend on.
pub fn inputs(state: &State) -> Vec<(bool, LinkState)> {
    state.chips.values().map(|chip| (chip.link_down, chip.links.clone())).collect()
}

/// A chip's directory below `sys`, which is inside that of its slot's bridge.
fn pci_directory(bus: u8) -> String {
    let (root, slot) = (bus & 0xF0, bus & 0x0F);
    format!("devices/pci0000:{root:02x}/0000:{root:02x}:{slot:02x}.0/0000:{bus:02x}:00.0")
}

/// Creates a chip's directory, and the link to it in the list of devices.
pub fn create_pci_directory(root: &Path, bus: u8) -> Result<()> {
    let (directory, list) = (pci_directory(bus), root.join("sys/bus/pci/devices"));
    fs::create_dir_all(root.join("sys").join(&directory))?;
    fs::create_dir_all(&list)?;
    let link = list.join(format!("0000:{bus:02x}:00.0"));
    // The chips of one card can share an address.
    if !link.exists() {
        symlink(format!("../../../{directory}"), link)?;
    }
    Ok(())
}

pub fn write(dir: &Path, spec: &Spec, state: &State) -> Result<()> {
    for (index, chip) in spec.chips.iter().enumerate() {
        let Some(now) = state.chips.get(&chip.physical.into()) else { continue };
        if let Some(bus) = chip.pci_bus {
            write_pcie(&root_of(dir).join("sys").join(pci_directory(bus)), spec, &now.links)?;
        }
        let outputs = match spec.family {
            Family::A950 => [("optical", ub_optical(&now.links.damage)), ("bit_err", bit_err(now))],
            _ if spec.roce => [
                ("optical", roce_optical(&now.links.damage)),
                ("link_stat", link_stat(chip.physical, now)),
            ],
            _ => continue,
        };
        for (query, text) in outputs {
            // The tool takes the same id as the device node has.
            replace(&dir.join(format!("tool-output/{}-{query}", spec.node_number(index))), &text)?;
        }
    }
    Ok(())
}

/// A reader never sees half of the file.
fn replace(path: &Path, contents: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    let staged = path.with_extension("new");
    write_file(&staged, contents)?;
    Ok(fs::rename(staged, path)?)
}

fn write_pcie(device: &Path, spec: &Spec, links: &LinkState) -> Result<()> {
    // The lanes, and the highest speed of the chip and of its slot. A 910B is faster than its slot.
    let (lanes, chip_speed, slot_speed) = match spec.family {
        // These chips reach the host over HCCS.
        Family::A3 => return Ok(()),
        Family::A310 => (4, 8.0, 8.0),
        Family::A310p | Family::A910a => (16, 16.0, 16.0),
        Family::A910b => (16, 32.0, 16.0),
        Family::A950 => (16, 32.0, 32.0),
    };
    let speed = |gigatransfers: f64| format!("{gigatransfers:.1} GT/s PCIe");
    for (file, text) in [
        ("current_link_width", links.damage.pcie_lanes.unwrap_or(lanes).to_string()),
        ("current_link_speed", speed(links.damage.pcie_gigatransfers.unwrap_or(slot_speed))),
        ("max_link_width", lanes.to_string()),
        ("max_link_speed", speed(chip_speed)),
        ("../max_link_width", "16".to_owned()),
        ("../max_link_speed", speed(slot_speed)),
        ("aer_dev_correctable", format!("TOTAL_ERR_COR {}", links.counters.pcie_errors)),
        ("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL 0".to_owned()),
        ("aer_dev_fatal", "TOTAL_ERR_FATAL 0".to_owned()),
    ] {
        replace(&device.join(file), &(text + "\n"))?;
    }
    Ok(())
}

fn link_stat(physical: u8, chip: &ChipState) -> String {
    let downs = u64::from(chip.links.counters.downs);
    let ups = downs + u64::from(!chip.link_down);
    format!(
        "[devid {physical}]link up count       : {ups}\n\
         [devid {physical}]link down count     : {downs}\n"
    )
}

fn bit_err(chip: &ChipState) -> String {
    let counters = &chip.links.counters;
    format!(
        "port_id: 0x8\nst_fec_decoding_fail_num: {:#x}\nst_fec_err_bit_num: {:#x}\n",
        counters.fec_uncorrected, counters.fec_corrected
    )
}

fn snr(damage: &LinkDamage, lane: u8) -> f64 {
    damage.snr_decibels.get(&lane).copied().unwrap_or(23.0 + f64::from(lane) / 10.0)
}

fn roce_optical(damage: &LinkDamage) -> String {
    let mut text = "optical info:\n".to_owned();
    let mut line = |key: &str, value: &str| {
        let _ = writeln!(text, "{key:<21}: {value}");
    };
    let limits = [
        ("TxPower High Thres", "2.5000 mW"),
        ("TxPower Low Thres", "0.2000 mW"),
        ("RxPower High Thres", "2.3000 mW"),
        ("RxPower Low Thres", "0.1445 mW"),
    ];
    if damage.no_optical_module {
        line("present", "not present");
        let readings = ["temperature", "Vcc", "Tx Power", "Rx Power"];
        for key in readings.into_iter().chain(limits.map(|(key, _)| key)) {
            line(key, "NA");
        }
        return text;
    }
    line("present", "present");
    line("temperature", "41 C");
    line("Vcc", "3280.50 mV");
    for lane in LANES {
        let step = f64::from(lane);
        let sent = damage.sent_milliwatts.get(&lane).copied().unwrap_or(1.0 + step / 10.0);
        let received = damage.received_milliwatts.get(&lane).copied().unwrap_or(0.9 + step / 100.0);
        line(&format!("Tx Power{lane}"), &format!("{sent:.4} mW"));
        line(&format!("Rx Power{lane}"), &format!("{received:.4} mW"));
    }
    for (key, limit) in limits {
        line(key, limit);
    }
    for lane in LANES {
        line(&format!("Media SNR Lane{lane}"), &format!("{:.4} dB", snr(damage, lane)));
    }
    text
}

/// The cells from the value to the status. `limits` are the high alarm, the high warning, the low
/// warning and the low alarm, in dBm.
fn light_cells(milliwatts: Option<&f64>, usual_dbm: f64, limits: [f64; 4]) -> String {
    let dbm = milliwatts.map_or(usual_dbm, |milliwatts| 10.0 * milliwatts.log10());
    let status = if (limits[3]..=limits[0]).contains(&dbm) { "Normal" } else { "Abnormal" };
    // As in the real tool, no light at all is printed as 0 dBm.
    let shown = if dbm < -40.0 { 0.0 } else { dbm };
    format!("{shown:.4} | {} | {status}", limits.map(|limit| format!("{limit:.4}")).join(" | "))
}

/// The tables of port 1/8, the only one of a simulated 950 that has a module.
fn ub_optical(damage: &LinkDamage) -> String {
    const RULE: &str = "+--------+\n";
    let mut text = format!(
        "{RULE}| UdieID | PortID | Items |\n{RULE}| 1 | 8 | Flags |\n{RULE}{RULE}\
         | Device | UdieID | PortID | Items | Value | HighAlarm | HighWarn | LowWarn | LowAlarm \
         | Status | Optical_use |\n{RULE}"
    );
    for lane in LANES {
        let step = f64::from(lane) / 10.0;
        let (sent, received) = (&damage.sent_milliwatts, &damage.received_milliwatts);
        for (item, unit, cells) in [
            ("Bias", "mA", "7.5000 | 12 | 11 | 3 | 2 | Normal".to_owned()),
            ("TxPower", "dBm", light_cells(sent.get(&lane), 1.0 + step, [7.0, 5.5, -4.6, -7.6])),
            (
                "RxPower",
                "dBm",
                light_cells(received.get(&lane), -2.0 - step, [7.0, 5.5, -6.4, -9.4]),
            ),
            ("MediaSNR", "dB", format!("{:.4} | - | - | - | - | -", snr(damage, lane))),
        ] {
            let cells = if damage.no_optical_module { ["NA"; 6].join(" | ") } else { cells };
            let used = if item == "Bias" { format!("optical_{lane}") } else { "-".to_owned() };
            let _ = writeln!(text, "| 0 | 1 | 8 | {item} Lane{lane}({unit}) | {cells} | {used} |");
        }
    }
    text + RULE
}
