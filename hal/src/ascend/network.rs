//! A chip's RoCE port, which DCMI says little about: `hccn_tool` and `/etc/hccn.conf`.

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Host, PhysicalId, Quantity, Sample};

const TOOL: &str = "/usr/local/Ascend/driver/tools/hccn_tool";
const TOOL_LIMIT: Duration = Duration::from_secs(3);
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// The last value of `key` in lines of `key<separator>value`.
fn value<'a>(text: &'a str, key: &str, separator: char) -> Option<&'a str> {
    let mut pairs =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once(separator));
    pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value.trim())
}

/// IPv4 only.
pub fn configured_address(host: &Host, chip: PhysicalId) -> Option<IpAddr> {
    value(&host.read("/etc/hccn.conf")?, &format!("address_{chip}"), '=')?.parse().ok()
}

pub fn sample(host: &Host, chip: PhysicalId) -> Sample {
    let mut sample = Sample::default();
    let Some(tool) = host.locate(TOOL) else { return sample };
    let mut ask = |query: &str, quantity, parse: fn(&str) -> Option<f64>| {
        let output =
            run(&tool, &["-i", &chip.to_string(), query, "-g"]).map_err(|error| error.to_string());
        match output.and_then(|text| parse(&text).ok_or_else(|| "unexpected output".to_owned())) {
            Ok(value) => sample.values.push((quantity, value)),
            Err(why) => {
                sample.errors.push(Error::new(ErrorKind::Failed, format!("hccn_tool {query}"), why))
            }
        }
    };
    ask("-link", Quantity::LinkUp, |text| match value(text, "link status", ':')? {
        "UP" => Some(1.0),
        "DOWN" => Some(0.0),
        _ => None,
    });
    ask("-stat", Quantity::NetworkPackets, |text| {
        let count = |key| Some(value(text, key, ':')?.parse::<u64>().ok()? as f64);
        Some(count("roce_rx_all_pkt_num")? + count("roce_tx_all_pkt_num")?)
    });
    sample
}

/// The tool can hang on a sick chip. Its output is a socket, because that has a time-out.
fn run(tool: &Path, arguments: &[&str]) -> io::Result<String> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new(tool)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(theirs))
        .stderr(Stdio::null())
        .spawn()?;
    let deadline = Instant::now() + TOOL_LIMIT;
    let (mut output, mut piece) = (Vec::new(), [0; 4096]);
    let complete = loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match ours.set_read_timeout(Some(left)).and_then(|()| ours.read(&mut piece)) {
            Ok(0) => break true,
            Ok(count) if output.len() < MAX_OUTPUT_BYTES => output.extend(&piece[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            _ => break false,
        }
    };
    if !complete {
        child.kill()?;
    }
    match child.wait()? {
        _ if !complete => Err(io::Error::other("no end of output within 3 s and 1 MiB")),
        status if !status.success() => Err(io::Error::other(status.to_string())),
        _ => Ok(String::from_utf8_lossy(&output).into_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_found_however_the_file_was_saved() {
        let file =
            "\u{feff}Address_1 = 192.0.2.1\r\n#address_2=192.0.2.2\r\naddress_10=192.0.2.10\r\n";
        assert_eq!(value(file, "address_1", '='), Some("192.0.2.1"));
        assert_eq!(value(file, "address_2", '='), None);
    }

    #[test]
    fn a_tool_that_fails_hangs_or_floods_gives_an_error() {
        for script in ["echo link status: DOWN; exit 1", "exec sleep 600", "exec yes"] {
            assert!(run(Path::new("/bin/sh"), &["-c", script]).is_err(), "{script}");
        }
    }
}
