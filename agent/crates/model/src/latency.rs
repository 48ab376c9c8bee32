//! How long driver calls took. The probe counts them, and reports in batches.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The upper bounds of the buckets, in seconds. The last is the default `answer-timeout`.
const BOUNDS: [f64; 6] = [0.001, 0.01, 0.1, 0.5, 2.5, 10.0];

/// By operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latencies(pub BTreeMap<String, Latency>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latency {
    pub calls: u64,
    pub seconds: f64,
    within: [u64; BOUNDS.len()],
}

impl Latencies {
    pub fn observe(&mut self, operation: &str, took: Duration) {
        let seconds = took.as_secs_f64();
        let within = BOUNDS.map(|bound| (seconds <= bound).into());
        self.add(operation, &Latency { calls: 1, seconds, within });
    }

    pub fn merge(&mut self, batch: &Self) {
        for (operation, more) in &batch.0 {
            self.add(operation, more);
        }
    }

    fn add(&mut self, operation: &str, more: &Latency) {
        let total = self.0.entry(operation.to_owned()).or_default();
        total.calls = total.calls.saturating_add(more.calls);
        total.seconds += more.seconds;
        for (count, more) in total.within.iter_mut().zip(more.within) {
            *count = count.saturating_add(more);
        }
    }
}

impl Latency {
    /// Each bound, with the number of calls that took no longer.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        BOUNDS.into_iter().zip(self.within)
    }
}
