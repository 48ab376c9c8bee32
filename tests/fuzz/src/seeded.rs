//! Runs a check on seeded random inputs.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

/// Gives inputs to `check`, which panics on a bug and says whether the input was accepted.
pub fn run<S: Strategy>(cases: u32, inputs: S, check: impl Fn(S::Value) -> bool) {
    let variable = |name| std::env::var(name).map_or(1, |text| text.parse::<u32>().expect(name));
    let cases = cases.saturating_mul(variable("FUZZ_SCALE"));
    let mut runner = TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(variable("FUZZ_SEED").into()),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    });
    let accepted = Cell::new(0);
    let result = runner.run(&inputs, |input| {
        accepted.set(accepted.get() + u32::from(check(input)));
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    let (accepted, thread) = (accepted.get(), std::thread::current());
    println!("{}: {accepted} of {cases} accepted", thread.name().unwrap_or_default());
    assert!(accepted > cases / 10, "too few inputs get past the first check");
    assert!(accepted < cases, "no input was refused");
}
