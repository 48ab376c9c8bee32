//! An optical module's light and its own limits, from the output of `hccn_tool -optical`.

use std::ops::RangeInclusive;

use super::hccn_tool::{field, number, rows, value};
use crate::{Light, OpticalModule};

const LANES: usize = 4;
/// A module reports light as 16 bits, in steps of 0.1 µW.
const PLAUSIBLE_MILLIWATTS: RangeInclusive<f64> = 0.0..=6.6;

fn plausible(milliwatts: f64) -> Option<f64> {
    PLAUSIBLE_MILLIWATTS.contains(&milliwatts).then_some(milliwatts)
}

/// A module that has no value for a limit or a ratio gives 0.
fn is_set(number: &f64) -> bool {
    *number > 0.0
}

/// The module of a RoCE port. `None` if the text does not say whether there is one.
pub fn of_roce_port(text: &str) -> Option<OpticalModule> {
    let present = match value(text, "present", ':')? {
        "present" => true,
        "not present" => false,
        _ => return None,
    };
    let light = |way: &str| {
        let milliwatts = |key: String| field(text, &key).and_then(plausible);
        let lanes = (0..LANES).filter_map(|lane| milliwatts(format!("{way} Power{lane}")));
        Light {
            milliwatts: lanes.collect(),
            low: milliwatts(format!("{way}Power Low Thres")).filter(is_set),
            high: milliwatts(format!("{way}Power High Thres")).filter(is_set),
        }
    };
    let ratios = (0..LANES).filter_map(|lane| field(text, &format!("Media SNR Lane{lane}")));
    Some(OpticalModule {
        port: None,
        present,
        sent: light("Tx"),
        received: light("Rx"),
        snr_decibels: ratios.filter(is_set).collect(),
    })
}

/// One lane's row in a 950's table.
struct Row<'a> {
    item: &'a str,
    value: Option<f64>,
    high_warning: Option<f64>,
    low_warning: Option<f64>,
    abnormal: bool,
}

fn lane_rows(text: &str) -> Vec<Row<'_>> {
    let parsed = rows(text).filter_map(|cells| {
        let [_, _, _, item, value, _, high, low, _, status, ..] = cells[..] else { return None };
        Some(Row {
            item,
            value: number(value),
            high_warning: number(high),
            low_warning: number(low),
            abnormal: status == "Abnormal",
        })
    });
    parsed.filter(|row| row.item.contains(" Lane")).collect()
}

/// The tool prints 0 dBm, which is 1 mW, where there is no light at all. Only the row's status
/// tells the two apart.
fn light_in_table<'a>(lanes: impl Iterator<Item = &'a Row<'a>> + Clone) -> Light {
    let milliwatts = |dbm: f64| plausible(10_f64.powf(dbm / 10.0));
    let limit = |dbm: Option<f64>| dbm.filter(|dbm| *dbm != 0.0).and_then(milliwatts);
    let reading = |row: &Row| match row.value? {
        0.0 if row.abnormal => Some(0.0),
        dbm => milliwatts(dbm),
    };
    // A port's lanes can be in two modules, so the wider of their limits is taken.
    Light {
        milliwatts: lanes.clone().filter_map(reading).collect(),
        low: lanes.clone().filter_map(|row| limit(row.low_warning)).reduce(f64::min),
        high: lanes.filter_map(|row| limit(row.high_warning)).reduce(f64::max),
    }
}

/// The module of a 950's port. `None` if the text has no table of lanes.
pub fn of_ub_port(text: &str, port: (u8, u8)) -> Option<OpticalModule> {
    let all = lane_rows(text);
    if all.is_empty() {
        return None;
    }
    let lanes = |item: &'static str| {
        all.iter().filter(move |row| row.item.starts_with(item)).take(2 * LANES)
    };
    Some(OpticalModule {
        port: Some(port),
        present: all.iter().any(|row| row.value.is_some()),
        sent: light_in_table(lanes("TxPower")),
        received: light_in_table(lanes("RxPower")),
        snr_decibels: lanes("MediaSNR").filter_map(|row| row.value).filter(is_set).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copper_cable_has_no_lanes_and_a_two_lane_module_has_two() {
        let copper = "present : present\nTx Power : NA\nRxPower Low Thres : NA\n";
        let cable = of_roce_port(copper).unwrap();
        assert_eq!((cable.present, cable.received), (true, Light::default()));

        let text = "present : present\nRx Power0 : 0.9 mW\nRx Power1 : 0.0000 mW\nRx Power2 : NA\n\
                    RxPower High Thres : 0.0000 mW\nRxPower Low Thres : 0.1445 mW\n";
        let expected = Light { milliwatts: vec![0.9, 0.0], low: Some(0.1445), high: None };
        assert_eq!(of_roce_port(text).unwrap().received, expected);
    }

    #[test]
    fn zero_dbm_is_darkness_only_in_an_abnormal_row() {
        let text = "| 0 | 1 | 8 | RxPower Lane0(dBm) | 0.0000 | 7 | 0.0000 | -10 | -12 | Normal | - |\n\
                    | 0 | 1 | 8 | RxPower Lane1(dBm) | 0.0000 | 7 | 0.0000 | -10 | -12 | Abnormal | - |\n\
                    | 0 | 1 | 8 | RxPower Lane2(dBm) | 9999 | 7 | 0.0000 | -10 | -12 | Normal | - |\n";
        let light = of_ub_port(text, (1, 8)).unwrap().received;
        assert_eq!((light.milliwatts, light.high), (vec![1.0, 0.0], None));
        assert!((light.low.unwrap() - 0.1).abs() < 1e-9);
    }
}
