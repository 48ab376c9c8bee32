//! `npu-agent fleet`.

use anyhow::Result;
use npu_agent_cluster::fleet::{self, Member};
use npu_agent_telemetry::status::table::columns;

use super::output::{print, print_json};

pub async fn run(json: bool) -> Result<()> {
    let members = fleet::gather().await?;
    if json {
        return print_json(&serde_json::json!({"nodes": members}));
    }
    let fit: usize = members.iter().map(|member| member.fit).sum();
    let chips: usize = members.iter().map(|member| member.chips).sum();
    let mut lines = vec![format!("{fit} of {chips} chips fit on {} nodes", members.len())];
    if !members.is_empty() {
        lines.push(String::new());
        let header = ["NODE", "MODEL", "FIT", "FAULTY", "SEPARATED", "HELD", "NETWORK", "FAULTS"];
        lines.extend(columns(header, members.iter().map(row)));
    }
    print(&(lines.join("\n") + "\n"))
}

fn row(member: &Member) -> [String; 8] {
    let chips = |ids: &[String]| join_or_dash(ids.iter().map(|id| number(id)), ",");
    let faults = member.faults.iter().map(|fault| {
        format!("{}: {} ({})", number(&fault.chip), fault.codes.join(","), fault.level)
    });
    [
        member.node.clone(),
        member.model.clone(),
        format!("{}/{}", member.fit, member.chips),
        chips(&member.faulty),
        chips(&member.separated),
        chips(&member.held),
        chips(&member.network_unhealthy),
        join_or_dash(faults, "; "),
    ]
}

/// The `3` of `Ascend910-3`.
fn number(chip_id: &str) -> String {
    chip_id.rsplit('-').next().unwrap_or_default().to_owned()
}

fn join_or_dash(items: impl Iterator<Item = String>, separator: &str) -> String {
    let items: Vec<_> = items.collect();
    if items.is_empty() { "-".to_owned() } else { items.join(separator) }
}
