//! A function's sensors and link.

use super::function::{Function, names};
use crate::{Error, Host, PcieError, Quantity, Sample};

/// What drivers label the core's supply, in lower case and without spaces.
const CORE_RAILS: [&str; 4] = ["vccint", "vcore", "vddcore", "vddgfx"];

fn kept<T>(sample: &mut Sample, reading: Result<Option<T>, Error>) -> Option<T> {
    reading.map_err(|error| sample.errors.push(error)).ok().flatten()
}

/// The hwmon channels of one kind that have such a file, as `hwmon/hwmon3/temp1`, by number.
fn channels(function: &Function, kind: &str, file: &str) -> Vec<String> {
    let mut channels = Vec::new();
    for chip in names(&function.directory.join("hwmon")) {
        let files = names(&function.directory.join("hwmon").join(&chip));
        let number = |name: &String| name.strip_prefix(kind)?.strip_suffix(file)?.parse().ok();
        let mut numbers: Vec<u32> = files.iter().filter_map(number).collect();
        numbers.sort();
        channels.extend(numbers.iter().map(|number| format!("hwmon/{chip}/{kind}{number}")));
    }
    channels
}

pub fn sensors(function: &Function) -> Sample {
    let mut sample = Sample::default();
    let mut read = |channel: &String, file: &str| {
        let number = |text: &str| text.parse::<i64>().ok().map(|integer| integer as f64);
        kept(&mut sample, function.parsed(&format!("{channel}{file}"), number))
    };
    let temperatures = channels(function, "temp", "_input");
    let hottest =
        temperatures.iter().filter_map(|channel| read(channel, "_input")).reduce(f64::max);
    // Later channels usually measure parts of the first, so a sum would count them twice.
    let power = ["_input", "_average"]
        .into_iter()
        .find_map(|file| read(channels(function, "power", file).first()?, file));
    let is_core = |channel: &&String| {
        let label = function.text(&format!("{channel}_label")).unwrap_or_default();
        CORE_RAILS.contains(&label.to_lowercase().replace([' ', '_'], "").as_str())
    };
    let rails = channels(function, "in", "_input");
    let voltage = rails.iter().find(is_core).and_then(|channel| read(channel, "_input"));
    let values = [
        (Quantity::Celsius, hottest.map(|millidegrees| millidegrees / 1e3)),
        (Quantity::Watts, power.map(|microwatts| microwatts / 1e6)),
        (Quantity::Volts, voltage.map(|millivolts| millivolts / 1e3)),
        (Quantity::DriverBound, Some(function.driver().is_some().into())),
    ];
    sample.values.extend(values.into_iter().filter_map(|(what, value)| Some((what, value?))));
    sample
}

fn add_link_figures(function: &Function, figures: &[(Quantity, &str)], sample: &mut Sample) {
    for &(quantity, file) in figures {
        // A speed looks like `8.0 GT/s PCIe`. A function without a link of its own reports the
        // speed `Unknown`, and 0, 63 or 255 lanes.
        let text = kept(sample, function.attribute(file)).unwrap_or_default();
        let value = text.split(' ').next().and_then(|number| number.parse().ok());
        let known = |value: &f64| value.is_finite() && ![0.0, 63.0, 255.0].contains(value);
        sample.values.extend(value.filter(known).map(|value| (quantity, value)));
    }
}

/// For a device that another backend serves. Files that cannot be read are left out without an
/// error, since a chip that is not really on PCIe can have such files.
pub fn add_link_and_slot(host: &Host, address: &str, sample: &mut Sample) {
    let Some(function) = Function::at(host, address) else { return };
    let mut found = link(&function);
    // A device's directory is inside that of the bridge at the other end of its link.
    if let Some(directory) = function.directory.parent() {
        let figures = [
            (Quantity::PcieSlotMaxGigatransfers, "max_link_speed"),
            (Quantity::PcieSlotMaxLanes, "max_link_width"),
        ];
        add_link_figures(&Function { directory: directory.to_owned() }, &figures, &mut found);
    }
    sample.values.extend(found.values);
}

pub fn link(function: &Function) -> Sample {
    let mut sample = Sample::default();
    let figures = [
        (Quantity::PcieGigatransfers, "current_link_speed"),
        (Quantity::PcieMaxGigatransfers, "max_link_speed"),
        (Quantity::PcieLanes, "current_link_width"),
        (Quantity::PcieMaxLanes, "max_link_width"),
    ];
    add_link_figures(function, &figures, &mut sample);
    for class in [PcieError::Correctable, PcieError::NonFatal, PcieError::Fatal] {
        let count = kept(&mut sample, function.errors(class));
        sample.values.extend(count.map(|count| (Quantity::PcieErrors(class), count as f64)));
    }
    sample
}
