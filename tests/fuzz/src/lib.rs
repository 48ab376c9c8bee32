//! Fuzzing, for the unit tests of every crate.
//!
//! [`run`] gives a check seeded mutations of valid input. `FUZZ_SEED` chooses other inputs, and
//! `FUZZ_SCALE` multiplies their number. [`target`] does the same, and the script `run` in this
//! crate's directory can also hand its check to libFuzzer, which is guided by coverage.

#![allow(clippy::unwrap_used, reason = "only tests use this crate")]

mod bytes;
mod json;
mod libfuzzer;
mod parts;
mod seeded;

pub use bytes::{Edit, edits, mutate, text};
pub use json::json;
pub use parts::{choose, join, lossy};
use proptest::prelude::*;
use proptest::sample::select;
pub use seeded::run;

/// Fuzzes `check`, which takes an input of `N` parts, panics on a bug, and says whether the input
/// was accepted. Each seed is made with [`join`], and must be accepted.
///
/// An ordinary build tries `cases` seeded mutations. With the feature `libfuzzer` this starts
/// libFuzzer instead, which ends the process when it is done.
pub fn target<const N: usize>(cases: u32, seeds: Vec<Vec<u8>>, check: fn([&[u8]; N]) -> bool) {
    let check = move |input: &[u8]| check(parts::first(input));
    for seed in &seeds {
        assert!(check(seed), "this seed is refused: {}", seed.escape_ascii());
    }
    if cfg!(feature = "libfuzzer") {
        libfuzzer::start(&seeds, Box::new(check));
    }
    // An edit of the whole input stands in for libFuzzer's own mutations, and can break its JSON.
    let of_whole = prop_oneof![3 => Just(Vec::new()), 1 => edits(1..2)];
    let inputs = (select(seeds), edits(1..3), of_whole).prop_map(|(seed, of_parts, of_whole)| {
        mutate(of_parts.into_iter().fold(seed, parts::change), &of_whole)
    });
    run(cases, inputs, |input| check(&input));
}
