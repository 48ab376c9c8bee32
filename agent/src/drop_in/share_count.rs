//! The vendor's plugin ignores `-shareDevCount` on chips that cannot be shared, so that one
//! manifest serves every kind of node.

use npu_agent_engine::store::peek;
use npu_agent_probe::survey::{Depth, survey_all};
use tracing::warn;

use crate::config::{Settings, ShareCount};

/// Turns sharing off if the driver describes chips, and none of them can be shared.
pub async fn fit_to_chips(settings: &mut Settings) {
    if settings.share_count.0 == 1 || settings.soft_share_dir.is_some() {
        return;
    }
    let can_share = can_share(settings).await;
    if !can_share.is_empty() && !can_share.contains(&true) {
        warn!(
            "-shareDevCount has no effect: this node's chips cannot be shared, and are given whole"
        );
        settings.share_count = ShareCount(1);
    }
}

/// One answer for each known chip. A paused node's driver must stay closed, so its stored chips stand in.
async fn can_share(settings: &Settings) -> Vec<bool> {
    if let Some(file) = peek(&settings.state_dir).filter(|file| file.state.pause.is_some()) {
        return file.state.chips.iter().map(|chip| chip.device.modes.shares).collect();
    }
    let surveys =
        survey_all(&settings.driver_config(), Depth::Chips, settings.answer_timeout).await;
    let chips = surveys.iter().flat_map(|survey| &survey.chips);
    chips.filter(|chip| chip.described).map(|chip| chip.device.modes.shares).collect()
}
