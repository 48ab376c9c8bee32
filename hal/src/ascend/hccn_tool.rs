//! Running `hccn_tool`, and reading what it prints.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::degradation::{Call, OptionalCalls};
use super::first_line::first_line;
use crate::{Error, ErrorKind, Host, Sample};

const TOOL: &str = "/usr/local/Ascend/driver/tools/hccn_tool";
const TOOL_LIMIT: Duration = Duration::from_secs(3);
/// Between two looks at a tool that is about to end.
const PAUSE: Duration = Duration::from_millis(1);
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// Runs the tool with these arguments, and returns what it printed.
type Run<'a> = Box<dyn Fn(&[&str]) -> io::Result<String> + 'a>;

pub struct Tool<'chip> {
    run: Run<'chip>,
    /// The chip's reset counter, and its value when this sample began.
    resets: (&'chip AtomicU64, u64),
    hung: bool,
    pub sample: Sample,
}

impl<'chip> Tool<'chip> {
    /// Returns the sample that `read` collects. On a host without the tool, the sample holds only a
    /// refusal.
    pub fn sample(host: &Host, resets: &'chip AtomicU64, read: impl FnOnce(&mut Self)) -> Sample {
        let Some(path) = host.locate(TOOL) else {
            let absent = Error::new(ErrorKind::Unsupported, "hccn_tool", "not on this host");
            return Sample { refused: vec![absent], ..Sample::default() };
        };
        let mut tool = Self::new(Box::new(move |arguments| run(&path, arguments)), resets);
        read(&mut tool);
        tool.sample
    }

    pub fn new(run: Run<'chip>, resets: &'chip AtomicU64) -> Self {
        let resets = (resets, resets.load(Ordering::Relaxed));
        Self { run, resets, hung: false, sample: Sample::default() }
    }

    /// Whether to skip the rest of this sample, which can take dozens of runs. The tool is not run
    /// again once a run has hung or a reset has started.
    pub fn given_up(&self) -> bool {
        self.hung || self.resets.0.load(Ordering::Relaxed) != self.resets.1
    }

    /// A failure, or output that `parse` does not know, is counted under the name of the `query`.
    pub fn ask<T>(
        &mut self,
        query: &str,
        line: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        if self.given_up() {
            return None;
        }
        self.attempt(query, line, parse).map_err(|error| self.sample.errors.push(error)).ok()
    }

    /// Like [`Self::ask`], for a query that older versions of the tool lack.
    pub fn ask_optional<T>(
        &mut self,
        (calls, call): (&OptionalCalls, Call),
        query: &str,
        line: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        if self.given_up() {
            return None;
        }
        let mut sample = std::mem::take(&mut self.sample);
        let answer = calls.ask(call, &mut sample, || self.attempt(query, line, parse));
        self.sample = sample;
        answer
    }

    fn attempt<T>(
        &mut self,
        query: &str,
        line: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, Error> {
        let output = (self.run)(&Vec::from_iter(line.split(' ')));
        self.hung = output.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
        let output = output.map_err(|error| error.to_string());
        let parsed = output.and_then(|text| parse(&text).ok_or("unexpected output".to_owned()));
        parsed.map_err(|why| Error::new(ErrorKind::Failed, format!("hccn_tool {query}"), why))
    }
}

/// The last value of `key` in lines of `key<separator>value`.
pub fn value<'a>(text: &'a str, key: &str, separator: char) -> Option<&'a str> {
    let mut pairs =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once(separator));
    pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value.trim())
}

/// The number that a value starts with. `NA`, `Unknown!` and the like give none.
pub fn number(value: &str) -> Option<f64> {
    let end = value.find(|c: char| !c.is_ascii_digit() && !"-.".contains(c));
    let number: f64 = value[..end.unwrap_or(value.len())].parse().ok()?;
    // Limit the size: no counter is wider, and a few hundred digits would parse as infinity.
    (number.abs() <= u64::MAX as f64).then_some(number)
}

/// The number in the line `key: number unit`.
pub fn field(text: &str, key: &str) -> Option<f64> {
    number(value(text, key, ':')?)
}

pub fn link_up(state: &str) -> Option<f64> {
    match state {
        "UP" => Some(1.0),
        "DOWN" => Some(0.0),
        _ => None,
    }
}

/// The send and receive rates, in MB/s.
pub fn bandwidth(text: &str) -> Option<[(&'static str, f64); 2]> {
    Some([("tx_rate", field(text, "Bandwidth TX")?), ("rx_rate", field(text, "Bandwidth RX")?)])
}

/// The cells of each row of the ruled tables in `text`, headings too.
pub fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = text.lines().filter_map(|line| line.trim().strip_prefix('|'));
    rows.map(|row| row.split('|').map(str::trim).collect())
}

/// Runs the tool, which can hang on a faulty chip. Its output goes to a socket, because a socket
/// supports a read timeout.
fn run(tool: &Path, arguments: &[&str]) -> io::Result<String> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let (error_output, theirs_for_errors) = UnixStream::pair()?;
    // Non-blocking, so that a tool that fills the stderr socket loses the rest instead of waiting
    // for a reader.
    theirs_for_errors.set_nonblocking(true)?;
    let mut child = Command::new(tool)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(theirs))
        .stderr(OwnedFd::from(theirs_for_errors))
        .spawn()?;
    let deadline = Instant::now() + TOOL_LIMIT;
    let (mut output, mut piece) = (Vec::new(), [0; 4096]);
    let complete = loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match ours.set_read_timeout(Some(left)).and_then(|()| ours.read(&mut piece)) {
            Ok(0) => break true,
            Ok(count) if output.len() < MAX_OUTPUT_BYTES => {
                output.extend(&piece[..count]);
                // Let the tool finish, so that this thread does not wake for each line.
                if count < piece.len() {
                    sleep(PAUSE);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            _ => break false,
        }
    };
    while complete && child.try_wait()?.is_none() && Instant::now() < deadline {
        sleep(PAUSE);
    }
    let complete = complete && child.try_wait()?.is_some();
    // If the tool cannot be killed, the wait below blocks this thread. That is intended: it keeps
    // more stuck processes from piling up.
    if !complete {
        child.kill()?;
    }
    match child.wait()? {
        _ if !complete => {
            Err(io::Error::new(io::ErrorKind::TimedOut, "no end within 3 s and 1 MiB"))
        }
        status if !status.success() => {
            // The tool prints its own errors to standard output.
            let words =
                read_complaint(error_output).or(first_line(&String::from_utf8_lossy(&output)));
            Err(io::Error::other(
                words.map_or(status.to_string(), |words| format!("{status}: {words}")),
            ))
        }
        _ => Ok(String::from_utf8_lossy(&output).into_owned()),
    }
}

fn read_complaint(mut standard_error: UnixStream) -> Option<String> {
    let mut start = [0; 4096];
    standard_error.set_nonblocking(true).ok()?;
    let count = standard_error.read(&mut start).ok()?;
    first_line(&String::from_utf8_lossy(&start[..count]))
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
    fn only_a_number_is_a_reading() {
        for (text, expected) in [
            ("3250.10 mV", Some(3250.1)),
            ("-2.5dBm", Some(-2.5)),
            ("18446744073709551615", Some(u64::MAX as f64)),
            (&"9".repeat(400), None),
            ("NA", None),
            ("NaN", None),
            ("-", None),
            ("Unknown! Mb/s", None),
            ("not supported", None),
        ] {
            assert_eq!(number(text), expected, "{text}");
        }
    }

    #[test]
    fn nothing_is_run_once_a_reset_has_begun() {
        let resets = AtomicU64::new(0);
        let echo = |arguments: &[&str]| run(Path::new("/bin/echo"), arguments);
        let mut tool = Tool::new(Box::new(echo), &resets);
        assert_eq!(tool.ask("-link", "7", number), Some(7.0));
        resets.fetch_add(1, Ordering::Relaxed);
        assert_eq!(tool.ask("-link", "7", number), None);
    }

    #[test]
    fn a_tool_that_fails_hangs_or_floods_gives_an_error() {
        for script in
            ["echo link status: DOWN; exit 1", "exec sleep 600", "exec yes", "exec sleep 600 >&-"]
        {
            assert!(run(Path::new("/bin/sh"), &["-c", script]).is_err(), "{script}");
        }
    }
}
