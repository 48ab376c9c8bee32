//! Random delays, so that nodes that lost the API server together do not return to it together.

use std::time::Duration;

/// Anything from zero to `limit`.
pub fn up_to(limit: Duration) -> Duration {
    limit.mul_f64(fastrand::f64())
}

/// Up to a quarter less than `limit`, for a period that must not be exceeded.
pub fn just_under(limit: Duration) -> Duration {
    limit - up_to(limit / 4)
}

/// Up to a quarter more or less than `mean`, for a period whose average rate must stay the same.
pub fn around(mean: Duration) -> Duration {
    mean - mean / 4 + up_to(mean / 2)
}
