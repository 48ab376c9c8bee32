//! The vendor's plugin can offer its chips under other names, and the agent cannot. Serving them
//! under the usual ones would leave every pod of such a cluster Pending.

use std::path::Path;

use anyhow::{Result, ensure};
use npu_agent_document::{Document, Mistake, Warnings};
use npu_agent_engine::text_file;

const NAME: &str = "deviceNameCustomization.json";

/// Fails if the file renames anything. The vendor's plugin ignores a file that it cannot read.
pub fn refuse(policy_dir: &Path) -> Result<()> {
    let path = policy_dir.join(NAME);
    let Ok(Some(text)) = text_file::read_or_give_up(&path) else { return Ok(()) };
    ensure!(
        renames_any(&text) != Ok(true),
        "{} asks for other names for the chips, which npu-agent does not support",
        path.display()
    );
    Ok(())
}

fn renames_any(text: &str) -> Result<bool, Mistake> {
    for entry in Document::json(text)?.root().list() {
        let [kind] = entry.lenient_keys(["ResourceType"], &mut Warnings::default())?;
        if kind.text().is_ok_and(|kind| !kind.is_empty()) {
            return Ok(true);
        }
    }
    Ok(false)
}
