//! Fuzzes a history file: reading it, rewriting it, thinning it, and going on with it after a restart.

use npu_agent_fuzz::{choose, join, target};

use super::files::GOLDEN;
use super::*;
use crate::contents::Contents;
use crate::thinning::thin;

/// What a line has before its time: `{"crc":"1c291ca3",`.
const CHECKSUM_BYTES: usize = 18;

/// Gives each line that has no checksum the right one. Hardly any change would get past it otherwise.
fn with_checksums(file: &[u8]) -> Vec<u8> {
    let complete = |line: &[u8]| match line.strip_prefix(b"{") {
        Some(checked) if checked.starts_with(br#""at""#) => {
            [format!(r#"{{"crc":"{:08x}","#, crc32fast::hash(checked)).as_bytes(), checked].concat()
        }
        _ => line.to_vec(),
    };
    Vec::from_iter(file.split(|byte| *byte == b'\n').map(complete)).join(&b'\n')
}

/// A rewrite removes the damaged lines, and changes no answer.
fn check_rewrite(bench: &Bench, file: &[u8]) {
    let contents = Contents::parse(file);
    let rewritten = contents.encode(bench.now.at);
    let again = Contents::parse(rewritten.as_bytes());
    assert_eq!((again.damaged_lines, again.unknown.len()), (0, contents.unknown.len()));
    assert_eq!(again.encode(bench.now.at), rewritten);
    assert_eq!(bench.parse(rewritten.as_bytes()), bench.parse(file));
}

/// Thinning keeps to the limit, counts what it drops, and drops what is ongoing last.
fn check_thinning(bench: &Bench, file: &[u8], limit: usize) {
    let count = |contents: &Contents, ongoing: bool| {
        contents.entries.iter().filter(|(_, entry)| entry.ongoing == ongoing).count()
    };
    let size = |contents: &Contents| {
        (contents.entries.len() + contents.recordings.len() + contents.unknown.len()) as u64
    };
    let (mut before, mut after) = (Contents::parse(file), Contents::parse(file));
    // This removes only the recordings that have no entry.
    thin(&mut before, usize::MAX);
    thin(&mut after, limit);
    assert!(after.encode(bench.now.at).len() <= limit || size(&after) == 0);
    assert_eq!(after.chip.is_some(), before.chip.is_some());
    assert_eq!(
        after.lost.dropped,
        before.lost.dropped.saturating_add(size(&before) - size(&after))
    );
    assert!(count(&after, true) == count(&before, true) || count(&after, false) == 0);
}

/// An answer counts what it leaves out, can be printed, and can be read by the command that asked.
fn check_answer(bench: &Bench, file: &[u8], limit: usize) {
    let query = Query { limit, recordings: 1, ..Query::default() };
    let answer = query.select(Contents::parse(file), bench.now);
    assert!(answer.entries.len() <= limit);
    assert_eq!(answer.entries.len() + answer.omitted as usize, bench.parse(file).entries.len());
    for entry in &answer.entries {
        let shown = crate::time_text(entry.unix_ms) + &entry.what() + &entry.describe();
        assert!(!shown.contains(char::is_control), "{shown:?}");
    }
    let sent: ChipHistory = serde_json::from_slice(&serde_json::to_vec(&answer).unwrap()).unwrap();
    assert_eq!(sent.entries.len(), answer.entries.len());
}

/// An agent that starts on the file records a fault, and loses no earlier entry.
fn check_restart(bench: &mut Bench, file: &[u8]) {
    let before = Contents::parse(file).entries;
    bench.directory().create().unwrap();
    fs::write(bench.path("D0"), file).unwrap();
    // The agent's first id is random, so it is none of the file's.
    let is_free = |first: &u64| before.iter().all(|(_, entry)| entry.id.abs_diff(*first) > 2000);
    bench.tracker.context.next_id = (0..).step_by(5000).find(is_free).unwrap();
    bench.restart().raise(0, HARMFUL, Level::Separate).decide();

    let mut file = [file, b"\n"].concat();
    for addition in bench.tracker.additions() {
        file.extend(addition.lines.as_bytes());
    }
    let after = Contents::parse(&file).entries;
    assert!(after.iter().any(|(_, entry)| entry.ongoing && entry.is_fault()));
    assert!(after.len() >= before.len());
    for ((_, old), (_, new)) in before.iter().zip(&after) {
        assert!((new.id, new.unix_ms) == (old.id, old.unix_ms) && new.count >= old.count);
    }
}

#[test]
fn fuzz_target() {
    let unchecked: String =
        GOLDEN.lines().flat_map(|line| ["{", &line[CHECKSUM_BYTES..], "\n"]).collect();
    let ongoing: String = unchecked.split_inclusive('\n').take(6).collect();
    let seeds = [GOLDEN, &unchecked, &ongoing].map(|file| join(&[file.as_bytes(), &[0; 3]]));
    target(200, seeds.into(), |[file, choices]| {
        let file = with_checksums(file);
        let mut bench = Bench::new(1);
        bench.wait(choose(choices, 0, &[SECOND, HOUR, 100 * DAY]));
        check_rewrite(&bench, &file);
        check_thinning(&bench, &file, choose(choices, 1, &[1500, 600, 4000, 0]));
        check_answer(&bench, &file, choose(choices, 2, &[3, 1, MAX_ENTRIES]));
        check_restart(&mut bench, &file);
        Contents::parse(&file).damaged_lines == 0
    });
}
