//! Mutations of bytes and text.

use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Twice what one HTTP/2 frame may hold. Repeated edits could otherwise grow an input to megabytes.
const MAX_BYTES: usize = 32_768;
/// The edges of each type that a number is read into, and what is only like a number.
#[rustfmt::skip]
const NUMBERS: [&str; 24] = [
    "0", "1", "2", "-1", "-0", "+1", "007", "0x10", "1.5", "1e9", "100", "101", "255", "256", "65536",
    "2147483648", "4294967295", "4294967296", "9223372036854775807", "-9223372036854775808",
    "18446744073709551615", "18446744073709551616", "NaN", "inf",
];
#[rustfmt::skip]
const TOKENS: [&str; 24] = [
    " ", "\t", "\n", "\r\n", "\0", "\u{1b}[2J", "\u{feff}", "é", "İ", "\u{2028}", ",", "-", "_", ".",
    ":", "=", "|", "\"", "\\", "[", "{", "&a ", "*a", "../",
];

/// One change. Its numbers mean something only with the input that it is made to.
#[derive(Clone, Copy, Debug)]
pub struct Edit {
    pub kind: u8,
    pub place: Index,
    pub choice: Index,
}

pub fn edits(count: Range<usize>) -> impl Strategy<Value = Vec<Edit>> {
    let edit = any::<(u8, Index, Index)>();
    prop::collection::vec(
        edit.prop_map(|(kind, place, choice)| Edit { kind, place, choice }),
        count,
    )
}

/// One of the samples, with up to three edits.
pub fn text(samples: &[&str]) -> impl Strategy<Value = String> + use<> {
    let samples = select(Vec::from_iter(samples.iter().map(|sample| sample.to_string())));
    (samples, edits(0..4)).prop_map(|(sample, edits)| {
        String::from_utf8_lossy(&mutate(sample.into(), &edits)).into_owned()
    })
}

pub fn mutate(mut bytes: Vec<u8>, edits: &[Edit]) -> Vec<u8> {
    for edit in edits {
        let (range, new) = edit.replacement(&bytes);
        if bytes.len() + new.len() <= MAX_BYTES {
            bytes.splice(range, new);
        }
    }
    bytes
}

impl Edit {
    fn replacement(self, bytes: &[u8]) -> (Range<usize>, Vec<u8>) {
        let Self { kind, place, choice } = self;
        let at = place.index(bytes.len() + 1);
        let byte = at..bytes.len().min(at + 1);
        let number = || stretch(bytes, place, u8::is_ascii_digit);
        let word = |place| stretch(bytes, place, u8::is_ascii_alphanumeric);
        let line = || {
            let line = stretch(bytes, place, |byte| *byte != b'\n');
            line.start..bytes.len().min(line.end + 1)
        };
        let changed = |range: Range<usize>, change: &dyn Fn(&[u8]) -> Vec<u8>| {
            (range.clone(), change(&bytes[range]))
        };
        match kind % 16 {
            0..=2 => (number(), choice.get(&NUMBERS).as_bytes().into()),
            3 => (number(), vec![b'0' + choice.index(10) as u8]),
            // The largest float has 309 digits.
            4 => (number(), vec![b'9'; *choice.get(&[40, 308, 400])]),
            5 | 6 => (at..at, choice.get(&TOKENS).as_bytes().into()),
            7 => (at..at, choice.get(&TOKENS).repeat(300).into()),
            8 => (word(place), bytes[word(choice)].into()),
            9 => changed(word(place), &<[u8]>::to_ascii_uppercase),
            10 => changed(word(place), &|word| word.repeat(*choice.get(&[0, 2, 100]))),
            11 => changed(line(), &|line| line.repeat(*choice.get(&[0, 2, 20]))),
            12 => changed(byte, &|part| {
                part.iter().map(|byte| byte ^ (1 << choice.index(8))).collect()
            }),
            13 => (byte, vec![*choice.get(&[0, 1, 0x3f, 0x7f, 0x80, 0xff])]),
            14 => (at..bytes.len().min(at + 1 + choice.index(8)), Vec::new()),
            _ => (at..bytes.len(), Vec::new()),
        }
    }
}

/// One of the unbroken stretches of bytes that `belong`, or else the end.
fn stretch(bytes: &[u8], which: Index, belong: fn(&u8) -> bool) -> Range<usize> {
    let (mut all, mut start) = (Vec::new(), 0);
    for piece in bytes.split(|byte| !belong(byte)) {
        all.extend((!piece.is_empty()).then_some(start..start + piece.len()));
        start += piece.len() + 1;
    }
    if all.is_empty() { bytes.len()..bytes.len() } else { which.get(&all).clone() }
}
