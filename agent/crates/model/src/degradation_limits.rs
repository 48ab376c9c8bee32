//! The thresholds of the detectors of degradation. `docs/reference/degradation.md` gives the source of each.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::policy::Check;

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct DegradationLimits {
    /// The detectors that are switched off.
    pub disabled: BTreeSet<Check>,
    pub throttle: ThrottleLimits,
    pub wear: WearLimits,
    /// A link to another chip is narrow with fewer lanes than this.
    pub fabric_lanes: u64,
    pub fabric_errors: ErrorLimit,
    /// For the codewords that a network port could not correct.
    pub network_errors: ErrorLimit,
    pub pcie_errors: ErrorLimit,
    pub flaps: FlapLimits,
    pub optics: OpticalLimits,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThrottleLimits {
    /// How long the clock must be low under load, without a break.
    pub after: Duration,
    /// The clock is low when it is under this share of the rated one.
    pub clock_percent: u64,
    /// The least load at which the clock is judged.
    pub load_percent: u64,
    /// From this temperature heat is blamed, whatever the driver says.
    pub hot_celsius: u64,
    /// How long the reason stays on a chip that has gone idle.
    pub idle_hold: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WearLimits {
    /// From this many retired pages the memory is worn.
    pub retired_pages: u64,
    /// From this many it is worn out. So it is at either of the next two limits.
    pub replace_pages: u64,
    /// The banks of one channel that have multi-bit errors.
    pub replace_banks: u64,
    /// The addresses in one bank that have multi-bit errors.
    pub replace_rows: u64,
}

/// A counter must grow by over `errors` in each of `readings` readings within `window`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ErrorLimit {
    pub errors: u64,
    pub readings: u64,
    pub window: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FlapLimits {
    pub drops: u64,
    pub window: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpticalLimits {
    /// If set, this and the next replace the module's own limits, in both directions.
    pub min_dbm: Option<f64>,
    pub max_dbm: Option<f64>,
    pub min_snr_db: f64,
    /// Between the strongest and the weakest lane.
    pub max_spread_db: f64,
}

impl Default for DegradationLimits {
    fn default() -> Self {
        let errors = |errors| ErrorLimit { errors, readings: 3, window: 11 * MINUTE };
        Self {
            disabled: BTreeSet::new(),
            throttle: ThrottleLimits {
                after: MINUTE,
                clock_percent: 100,
                load_percent: 1,
                hot_celsius: 105,
                idle_hold: 30 * MINUTE,
            },
            wear: WearLimits {
                retired_pages: 16,
                replace_pages: 64,
                replace_banks: 4,
                replace_rows: 17,
            },
            fabric_lanes: 4,
            fabric_errors: errors(100),
            network_errors: errors(10),
            pcie_errors: errors(100),
            flaps: FlapLimits { drops: 5, window: 15 * MINUTE },
            optics: OpticalLimits {
                min_dbm: None,
                max_dbm: None,
                min_snr_db: 18.0,
                max_spread_db: 3.0,
            },
        }
    }
}
