//! Stops repeating the calls that a driver lacks.
//!
//! A driver that lacks a call does not always say so. An older one answers an unknown command with
//! "bad argument", and an older `hccn_tool` just fails.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::ascend::mutex::lock;
use crate::{Error, ErrorKind, Sample};

/// A call that has never answered is taken to be missing after this many failures.
const FAILURES_TO_GIVE_UP: u64 = 3;
/// It is then made on one turn in this many, in case the chip was at fault.
const TURNS_BETWEEN_RETRIES: u64 = 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Call {
    Firmware,
    RatedClock,
    ThrottleCause,
    EccCounts,
    EccRecords { multi_bit: bool },
    HccsState,
    HccsLanes,
    HccsCounts,
    HccsCounts32,
    PcieErrors,
    PciePhyErrors,
    Fec(Option<(u8, u8)>),
    LinkDowns,
}

enum Standing {
    HasAnswered,
    /// `turns` counts the times that it was wanted, whether or not it was made.
    NeverAnswered {
        turns: u64,
        error: Error,
    },
    Unsupported(Error),
}

/// How each call of one chip has fared since the driver was opened.
#[derive(Default)]
pub struct OptionalCalls(Mutex<HashMap<Call, Standing>>);

impl OptionalCalls {
    /// Makes a call unless the driver lacks it. Why there is no value is added to `sample`.
    pub fn ask<T>(
        &self,
        call: Call,
        sample: &mut Sample,
        make: impl FnOnce() -> Result<T, Error>,
    ) -> Option<T> {
        if let Some(refusal) = self.reason_to_skip(call) {
            sample.refused.push(refusal);
            return None;
        }
        match make() {
            Ok(value) => {
                lock(&self.0).insert(call, Standing::HasAnswered);
                return Some(value);
            }
            Err(error) if self.note_failure(call, &error) => sample.refused.push(error),
            Err(error) => sample.errors.push(error),
        }
        None
    }

    fn reason_to_skip(&self, call: Call) -> Option<Error> {
        match lock(&self.0).get_mut(&call)? {
            Standing::HasAnswered => None,
            Standing::Unsupported(error) => Some(error.clone()),
            Standing::NeverAnswered { turns, error } => {
                *turns += 1;
                let is_due =
                    *turns <= FAILURES_TO_GIVE_UP || turns.is_multiple_of(TURNS_BETWEEN_RETRIES);
                (!is_due).then(|| error.clone())
            }
        }
    }

    /// Returns whether the call now counts as missing.
    fn note_failure(&self, call: Call, error: &Error) -> bool {
        let mut calls = lock(&self.0);
        match (calls.get(&call), error.kind) {
            // A call that has worked is not missing, whatever it says now.
            (Some(Standing::HasAnswered), kind) => kind == ErrorKind::Unsupported,
            (_, ErrorKind::Unsupported) => {
                calls.insert(call, Standing::Unsupported(error.clone()));
                true
            }
            // The chip is booting or lost, which says nothing about the call.
            (_, ErrorKind::Gone) => {
                calls.remove(&call);
                false
            }
            (Some(Standing::NeverAnswered { turns, .. }), _) => *turns > FAILURES_TO_GIVE_UP,
            _ => {
                calls.insert(call, Standing::NeverAnswered { turns: 1, error: error.clone() });
                false
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Wants a failing call 30 times, and returns how often it was made and how often reported.
    fn fail(calls: &OptionalCalls, kind: ErrorKind) -> (usize, usize) {
        let (mut made, mut sample) = (0, Sample::default());
        for _ in 0..30 {
            calls.ask(Call::HccsLanes, &mut sample, || {
                made += 1;
                Err::<(), _>(Error::new(kind, "call", "no"))
            });
        }
        assert_eq!(sample.errors.len() + sample.refused.len(), 30);
        (made, sample.errors.len())
    }

    #[test]
    fn a_call_that_never_answers_is_made_seldom_or_never_again() {
        assert_eq!(fail(&OptionalCalls::default(), ErrorKind::Unsupported), (1, 0));
        assert_eq!(fail(&OptionalCalls::default(), ErrorKind::Failed), (6, 3));
        assert_eq!(fail(&OptionalCalls::default(), ErrorKind::Gone), (30, 30));
    }

    #[test]
    fn a_call_that_has_answered_is_never_given_up() {
        let calls = OptionalCalls::default();
        fail(&calls, ErrorKind::Failed);
        let answer = || calls.ask(Call::HccsLanes, &mut Sample::default(), || Ok(()));
        assert_eq!((0..10).filter_map(|_| answer()).count(), 1);
        assert_eq!(fail(&calls, ErrorKind::Failed), (30, 30));
    }
}
