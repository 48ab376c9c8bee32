//! `npu-agent fleet`.

mod details;
mod table;

use anyhow::Result;
use clap::Args;
use kube::Client;
use npu_agent_cluster::fleet::{self, Selection};
use npu_agent_engine::clock::unix_time;

use super::output::{print, print_json};

#[derive(Args)]
pub struct Options {
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Only the nodes with these labels, such as pool=training,zone!=b.
    #[arg(long, short = 'l', value_name = "LABELS")]
    selector: Option<String>,
    /// Only the nodes that need attention.
    #[arg(long)]
    trouble: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let selection = Selection { labels: options.selector, name: None };
    let mut fleet = fleet::gather(&client, &selection).await?;
    let mut lines = vec![table::totals(&fleet.nodes)];
    fleet.nodes.retain(|member| member.trouble || !options.trouble);
    if options.json {
        return print_json(&fleet);
    }
    lines.extend(fleet.unread.iter().flat_map(|note| details::wrap("", note)));
    if !fleet.nodes.is_empty() {
        lines.push(String::new());
        lines.extend(table::lines(&fleet.nodes));
    }
    let now = unix_time().as_secs();
    for member in fleet.nodes.iter().filter(|member| member.trouble) {
        lines.push(String::new());
        lines.extend(details::lines(member, now));
    }
    print(&(lines.join("\n") + "\n"))
}
