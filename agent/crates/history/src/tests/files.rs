//! The format, damage, age, and a disk that fails.

use super::*;
use crate::contents::Contents;

/// A file as version 1 is written. Every later release must read it, so it is never edited.
pub const GOLDEN: &str = include_str!("../../testdata/die-D0.v1.jsonl");

#[test]
fn a_file_of_version_1_is_read_whole() {
    let history = Bench::new(0).parse(GOLDEN.as_bytes());
    let known: serde_json::Value =
        serde_json::from_str(include_str!("../../testdata/die-D0.expected.json")).unwrap();
    assert_eq!(serde_json::to_value(&history).unwrap(), known);
    assert_eq!(file_name("die", "D0"), "die-D0-f315a852.v1.jsonl");
}

#[test]
fn a_rewrite_keeps_what_a_later_release_has_added() {
    let rewritten = Contents::parse(GOLDEN.as_bytes()).encode(Moment::default());
    assert!(rewritten.contains("a-later-key") && rewritten.contains("a-later-line"));
    assert_eq!(Bench::new(0).parse(rewritten.as_bytes()), Bench::new(0).parse(GOLDEN.as_bytes()));
}

#[test]
fn a_file_that_is_cut_at_any_byte_loses_only_its_last_line() {
    let bench = Bench::new(0);
    for length in 0..GOLDEN.len() {
        let is_line_end = GOLDEN.as_bytes()[length] == b'\n';
        let last_end = GOLDEN[..length].rfind('\n').map_or(0, |end| end + 1);
        let whole = if is_line_end { length } else { last_end };
        let (cut, expected) = (&GOLDEN.as_bytes()[..length], &GOLDEN.as_bytes()[..whole]);
        let (cut, mut expected) = (bench.parse(cut), bench.parse(expected));
        expected.damaged += u64::from(whole < length);
        assert_eq!(cut, expected, "cut at {length}");
    }
}

#[test]
fn any_changed_byte_is_noticed_and_costs_one_line() {
    let (bench, mut random) = (Bench::new(0), fastrand::Rng::with_seed(1));
    let lines: Vec<_> = GOLDEN.split_inclusive('\n').collect();
    let mut place = 0;
    for (index, line) in lines.iter().enumerate() {
        let others = [&lines[..index], &lines[index + 1..]].concat().concat();
        let expected = bench.parse(others.as_bytes());
        for _ in 0..line.len() {
            let mut bytes = GOLDEN.as_bytes().to_vec();
            bytes[place] ^= random.u8(1..);
            let found = bench.parse(&bytes);
            assert!(found.damaged > expected.damaged, "byte {place}");
            assert_eq!(
                (found.chip, found.entries),
                (expected.chip.clone(), expected.entries.clone())
            );
            place += 1;
        }
    }
}

#[test]
fn extreme_values_with_a_good_checksum_do_no_harm() {
    let (bench, mut random) = (Bench::new(0), fastrand::Rng::with_seed(2));
    let values = ["18446744073709551615", "-9223372036854775808", "0", "null", "[]", "\"\\u001b\""];
    for _ in 0..300 {
        let mut text = String::new();
        for line in GOLDEN.lines().map(|line| crate::line::Line::decode(line.as_bytes()).unwrap()) {
            let mut value: serde_json::Value = serde_json::from_str(line.value).unwrap();
            let fields = value.as_object_mut().unwrap();
            let field = random.usize(..fields.len());
            *fields.values_mut().nth(field).unwrap() =
                serde_json::from_str(random.choice(values).unwrap()).unwrap();
            let at = serde_json::from_value(random.i64(..).into()).unwrap();
            text += &crate::line::encode(at, line.tag, &value);
        }
        for entry in bench.parse(text.as_bytes()).entries {
            let shown = crate::time_text(entry.unix_ms) + &entry.what() + &entry.describe();
            assert!(!shown.contains(char::is_control));
        }
        let (mut contents, limit) = (Contents::parse(text.as_bytes()), random.usize(600..3000));
        crate::thinning::thin(&mut contents, limit);
        assert!(contents.encode(bench.now.at).len() <= limit);
    }
}

#[test]
fn a_torn_line_does_not_spoil_the_next_and_a_sweep_reports_it_once() {
    let mut bench = Bench::new(1);
    let path = bench.blip(0, 1, Level::Restart).blip(0, 2, Level::Restart).write().path("D0");
    let bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() - 9]).unwrap();
    bench.restart().blip(0, 3, Level::Restart).write();
    assert_eq!([(); 2].map(|()| bench.try_write(true).damaged_lines), [1, 0]);
    let codes: Vec<_> = bench.entries("D0", kind::REASON).iter().map(Entry::what).collect();
    assert_eq!(codes, ["fault 00000001", "fault 00000003"]);
    assert_eq!(bench.stored("D0").damaged, 1);
}

#[test]
fn entries_wait_within_a_bound_for_a_file_that_cannot_be_written() {
    let mut bench = Bench::new(2);
    fs::create_dir_all(bench.path("D0")).unwrap();
    bench.blip(0, HARMFUL, Level::Separate).blip(1, HARMFUL, Level::Separate);
    assert!(bench.try_write(false).error.unwrap().contains("die-D0"));
    assert_eq!(bench.entries("D1", kind::REASON).len(), 1);
    for code in 0..400 {
        bench.blip(0, code, Level::NotHandle).wait(60 * SECOND);
    }
    fs::remove_dir(bench.path("D0")).unwrap();
    let history = bench.write().stored("D0");
    assert_eq!((history.entries.len(), history.dropped), (256, 146));
    assert_eq!(history.entries[1].what(), "fault 80E01801");
}

#[test]
fn entries_expire_after_90_days_whatever_the_wall_clock_says() {
    for step_ms in [0, -1_700_000_000_000, 9_000_000_000_000] {
        let mut bench = Bench::new(2);
        bench.blip(0, 1, Level::Restart).raise(0, 2, Level::Restart).decide();
        bench.set_die(1, Some("new")).decide().write();
        bench.now.unix_ms = bench.now.unix_ms.saturating_add_signed(step_ms);
        bench.wait(89 * DAY).try_write(true);
        assert_eq!(bench.entries("D0", kind::REASON).len(), 2);
        assert!(bench.path("D1").exists());

        bench.wait(2 * DAY).try_write(true);
        assert_eq!(fs::read_to_string(bench.path("D0")).unwrap().lines().count(), 2);
        assert!(bench.entries("D0", kind::REASON)[0].ongoing);
        assert!(!bench.path("D1").exists());
    }
}

#[test]
fn a_jump_of_the_agents_own_clock_neither_deletes_entries_nor_keeps_them_for_ever() {
    let mut bench = Bench::new(1);
    bench.wait(500 * DAY).blip(0, 1, Level::Restart).write();
    for at in [Moment::default() + 900 * DAY, Moment::default()] {
        bench.now.at = at;
        bench.restart().try_write(true);
        assert_eq!(bench.entries("D0", kind::REASON).len(), 1);
    }
    bench.wait(91 * DAY).try_write(true);
    assert_eq!(bench.entries("D0", kind::REASON), []);
}

#[test]
fn files_of_a_newer_version_and_of_others_are_left_alone() {
    let mut bench = Bench::new(1);
    let directory = bench.decide().write().directory();
    let others = ["die-D0-0.v2.jsonl", "notes"].map(|name| directory.path.join(name));
    for path in &others {
        fs::write(path, "theirs").unwrap();
    }
    assert_eq!(bench.wait(200 * DAY).restart().decide().try_write(true).error, None);
    assert!(others.iter().all(|path| fs::read(path).unwrap() == b"theirs"));
    let report = Query::default().answer(&directory, &[], bench.now);
    assert!(report.notes[0].contains("a newer release"));
}
