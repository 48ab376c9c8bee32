//! The kernel's messages since the boot, as far as its buffer still has them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::time::{ClockId, clock_gettime};
use npu_hal::Host;

use super::archive::{Item, Part};
use super::faultdiag::format_utc;

/// Reading it takes nothing out of the buffer.
const DEVICE: &str = "/dev/kmsg";
/// A read must have room for a whole record, or it fails.
const READ_BYTES: usize = 16 << 10;
const MAX_BYTES: usize = 4 << 20;
const MAX_MESSAGES: usize = 50_000;
/// A record's priority is 8 times its facility plus its level, and the kernel's facility is 0.
const FIRST_PRIORITY_OF_PROGRAMS: u32 = 8;
/// Messages with these words, in lower case, quote the kernel's or a program's command line.
const QUOTES_ARGUMENTS: [&str; 4] = ["command line", "booting kernel:", "early option", "audit:"];
/// The indented messages that follow one of these are the first process's, from the command line.
const STARTS_ARGUMENTS: [&str; 2] = ["with arguments:", "with environment:"];

struct Message {
    since_boot: Duration,
    text: String,
}

pub fn messages(host: &Host) -> Result<Part> {
    let path = host.locate(DEVICE).with_context(|| format!("the host has no {DEVICE}"))?;
    let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path);
    let (messages, is_cut) = read(BufReader::with_capacity(READ_BYTES, file.context(DEVICE)?))?;

    let boot = SystemTime::now() - Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?);
    let (mut dmesg, mut syslog) = (String::new(), String::new());
    for Message { since_boot, text } in messages {
        let time = boot.checked_add(since_boot).unwrap_or(boot);
        dmesg += &format!("[{}] {text}\n", format_utc(time, "%a %b %e %H:%M:%S %Y"));
        syslog += &format!("{} kernel: {text}\n", format_utc(time, "%b %e %H:%M:%S"));
    }
    // ascend-fd looks for some of the kernel's messages only in the one, and for some in the other.
    let items = [Item::text("dmesg", &dmesg), Item::text("messages", &syslog)];
    Ok(Part::of(items.map(|item| item.cut_if(is_cut))))
}

/// The newest messages, and whether older ones were left out for their size.
fn read(mut records: impl BufRead) -> Result<(VecDeque<Message>, bool)> {
    let (mut messages, mut bytes, mut is_cut) = (VecDeque::<Message>::new(), 0, false);
    let mut is_in_arguments = false;
    loop {
        let mut record = Vec::new();
        match records.read_until(b'\n', &mut record) {
            Ok(0) => break,
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            // The next record was overwritten, and reading goes on with the oldest one left.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
            Err(error) => return Err(error).context(DEVICE),
        }
        let Some(message) = parse(&String::from_utf8_lossy(&record)) else { continue };
        let lower_case = message.text.to_lowercase();
        is_in_arguments = STARTS_ARGUMENTS.contains(&lower_case.trim())
            || (is_in_arguments && lower_case.starts_with(' '));
        if is_in_arguments || QUOTES_ARGUMENTS.iter().any(|words| lower_case.contains(words)) {
            continue;
        }
        bytes += message.text.len();
        messages.push_back(message);
        while bytes > MAX_BYTES || messages.len() > MAX_MESSAGES {
            bytes -= messages.pop_front().map_or(0, |oldest| oldest.text.len());
            is_cut = true;
        }
    }
    Ok((messages, is_cut))
}

/// A record is `PRIORITY,NUMBER,MICROSECONDS,FLAGS;TEXT`. `None` for one that a program wrote, and
/// for the indented details that can follow a record.
fn parse(record: &str) -> Option<Message> {
    let (header, text) = record.trim_end().split_once(';')?;
    let mut fields = header.split(',');
    let priority: u32 = fields.next()?.parse().ok()?;
    let since_boot = Duration::from_micros(fields.nth(1)?.parse().ok()?);
    (priority < FIRST_PRIORITY_OF_PROGRAMS).then(|| Message { since_boot, text: text.to_owned() })
}
