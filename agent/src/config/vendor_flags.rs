//! What the vendor's flags ask for, where no setting does the same.

use std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct VendorFlags {
    /// `-updateTime`: the interval of every group of metrics that is on.
    pub update_time: Option<Duration>,
    /// `-linkdownTimeout`: how long a link may be down under the built-in rule.
    pub link_down_timeout: Option<Duration>,
}
