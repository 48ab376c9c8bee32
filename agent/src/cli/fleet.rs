//! `npu-agent fleet`.

use anyhow::Result;

use super::print;
use npu_agent_cluster::fleet::{self, Member};
use npu_agent_telemetry::status::table::columns;

pub async fn run(json: bool) -> Result<()> {
    let members = fleet::gather().await?;
    if json {
        return print(
            &(serde_json::to_string_pretty(&serde_json::json!({"nodes": members}))? + "\n"),
        );
    }
    let total = |count: fn(&Member) -> usize| members.iter().map(count).sum::<usize>();
    let mut lines = vec![format!(
        "{} of {} chips fit on {} nodes",
        total(|it| it.fit),
        total(|it| it.chips),
        members.len()
    )];
    if !members.is_empty() {
        lines.push(String::new());
        let header = ["NODE", "MODEL", "FIT", "FAULTY", "SEPARATED", "HELD", "NETWORK", "FAULTS"];
        lines.extend(columns(header, members.iter().map(row)));
    }
    print(&(lines.join("\n") + "\n"))
}

fn row(member: &Member) -> [String; 8] {
    let number = |id: &String| id.rsplit('-').next().unwrap_or_default().to_owned();
    let list = |items: Vec<String>, between| {
        if items.is_empty() { "-".to_owned() } else { items.join(between) }
    };
    let chips = |ids: &[String]| list(ids.iter().map(number).collect(), ",");
    let faults = member
        .faults
        .iter()
        .map(|it| format!("{}: {} ({})", number(&it.chip), it.codes.join(","), it.level));
    [
        member.node.clone(),
        member.model.clone(),
        format!("{}/{}", member.fit, member.chips),
        chips(&member.faulty),
        chips(&member.separated),
        chips(&member.held),
        chips(&member.network_unhealthy),
        list(faults.collect(), "; "),
    ]
}
