//! Runs libFuzzer inside a unit test, so that a target can use its crate's private items.
//!
//! Only the last two statements need `libfuzzer-sys`. All else is compiled and linted in every build.
#![cfg_attr(not(feature = "libfuzzer"), allow(dead_code))]

use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs, process, ptr};

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::bytes::edits;
use crate::parts;

type Check = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;
type TestOneInput = unsafe extern "C" fn(data: *const u8, size: usize) -> c_int;
/// Changes the first `size` bytes of a buffer, and returns their new number, up to `max_size`.
type Mutator = fn(buffer: &mut [u8], size: usize, max_size: usize) -> usize;

/// libFuzzer's callback has no argument through which to pass this.
static CHECK: OnceLock<Check> = OnceLock::new();

#[allow(unsafe_code, reason = "libfuzzer-sys starts libFuzzer only as a program's `main`")]
unsafe extern "C" {
    fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> c_int;
    fn LLVMFuzzerRunDriver(
        argc: *mut c_int,
        argv: *mut *mut *mut c_char,
        callback: TestOneInput,
    ) -> c_int;
}

/// Writes the seeds to the directory `FUZZ_CORPUS`, and starts libFuzzer with the lines of
/// `FUZZ_ARGUMENTS`. The test harness would refuse those on the command line.
// It is inline so that no code refers to libFuzzer in a build without it.
#[inline]
#[allow(unsafe_code, reason = "libfuzzer-sys starts libFuzzer only as a program's `main`")]
pub fn start(seeds: &[Vec<u8>], check: Check) -> ! {
    assert!(CHECK.set(check).is_ok(), "one process can run only one target");
    let variable = |name| env::var(name).expect("use the script tests/fuzz/run");
    let corpus = PathBuf::from(variable("FUZZ_CORPUS"));
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
    let arguments = format!("fuzz\n{}", variable("FUZZ_ARGUMENTS"));
    let mut pointers =
        Vec::from_iter(arguments.lines().map(|line| CString::new(line).unwrap().into_raw()));
    let mut argc = c_int::try_from(pointers.len()).unwrap();
    pointers.push(ptr::null_mut());
    let mut argv = pointers.as_mut_ptr();
    // SAFETY: `argv` has `argc` C strings and a null pointer, and they last until the process ends.
    let status =
        unsafe { LLVMFuzzerRunDriver(&raw mut argc, &raw mut argv, LLVMFuzzerTestOneInput) };
    process::exit(status)
}

fn check(input: &[u8]) {
    CHECK.get().unwrap()(input);
}

/// libFuzzer's own mutations seldom leave JSON well formed, so every other one is ours.
fn mutate(buffer: &mut [u8], size: usize, max_size: usize, seed: u32, theirs: Mutator) -> usize {
    if seed.is_multiple_of(2) {
        return theirs(buffer, size, max_size);
    }
    let config = Config { rng_seed: RngSeed::Fixed(seed.into()), ..Config::default() };
    let edits = edits(1..2).new_tree(&mut TestRunner::new(config)).unwrap().current();
    let changed = edits.into_iter().fold(buffer[..size].to_vec(), parts::change);
    if changed.len() > max_size {
        return theirs(buffer, size, max_size);
    }
    buffer[..changed.len()].copy_from_slice(&changed);
    changed.len()
}

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|input: &[u8]| check(input));
#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate(buffer, size, max_size, seed, libfuzzer_sys::fuzzer_mutate)
});
