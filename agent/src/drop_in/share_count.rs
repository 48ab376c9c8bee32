//! The vendor's plugin ignores `-shareDevCount` on chips that cannot be shared, so that one
//! manifest serves every kind of node.

use npu_agent_probe::survey::{Depth, survey_all};
use tracing::warn;

use crate::config::{Settings, ShareCount};

/// Turns sharing off if the driver describes chips, and none of them can be shared.
pub async fn fit_to_chips(settings: &mut Settings) {
    if settings.share_count.0 == 1 || settings.soft_share_dir.is_some() {
        return;
    }
    let surveys =
        survey_all(&settings.driver_config(), Depth::Chips, settings.answer_timeout).await;
    let chips = surveys.iter().flat_map(|survey| &survey.chips);
    let described: Vec<_> = chips.filter(|chip| chip.described).collect();
    if !described.is_empty() && !described.iter().any(|chip| chip.device.modes.shares) {
        warn!(
            "-shareDevCount has no effect: this node's chips cannot be shared, and are given whole"
        );
        settings.share_count = ShareCount(1);
    }
}
