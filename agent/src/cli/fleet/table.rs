//! The totals and the table of nodes.

use npu_agent_cluster::fleet::{AgentState, Member, NodeState, Resource};
use npu_agent_telemetry::status::table::columns;

const MAX_CELL_CHARACTERS: usize = 16;

pub fn totals(members: &[Member]) -> String {
    let (mut chips, mut fit, mut free, mut unknown) = (0, 0, 0, 0);
    let mut is_free_known = true;
    for member in members {
        for resource in &member.resources {
            chips += resource.chips;
            fit += resource.fit;
            if !member.current {
                unknown += resource.chips;
            } else if member.state == NodeState::Ready {
                free += resource.free.unwrap_or(0);
                is_free_known &= resource.free.is_some();
            }
        }
    }
    let nodes = if members.len() == 1 { "node" } else { "nodes" };
    let at_least = if is_free_known { "" } else { "at least " };
    let mut text =
        format!("{fit} of {chips} chips fit on {} {nodes}, {at_least}{free} free", members.len());
    if unknown > 0 {
        text += &format!(", {unknown} unknown");
    }
    match members.iter().filter(|member| member.trouble).count() {
        0 => text,
        1 => format!("{text}; 1 node needs attention"),
        troubled => format!("{text}; {troubled} nodes need attention"),
    }
}

pub fn lines(members: &[Member]) -> Vec<String> {
    let header = ["NODE", "STATE", "AGENT", "DRIVER", "FAULTY", "RESET", "MODEL", "FIT", "FREE"];
    columns(header, members.iter().flat_map(rows))
}

/// One row for each resource. Only the first has the cells that describe the node.
fn rows(member: &Member) -> Vec<[String; 9]> {
    let agent = match member.agent.state {
        AgentState::Running if member.agent.vendor => "Vendor".to_owned(),
        state => state.to_string(),
    };
    let count = |chips: &[String]| match chips.len() {
        _ if !member.current => "?".to_owned(),
        0 => "-".to_owned(),
        count => count.to_string(),
    };
    let mut node_cells = [
        member.node.clone(),
        member.state.to_string(),
        agent,
        short_cell(member.driver.as_deref().unwrap_or_default()),
        count(&member.faulty),
        count(&member.awaiting_reset),
    ];
    let mut resources: Vec<_> =
        member.resources.iter().map(|resource| resource_cells(member, resource)).collect();
    if resources.is_empty() {
        resources.push([short_cell(&member.model), "?".to_owned(), "?".to_owned()]);
    }
    let rows = resources.into_iter().map(|[model, fit, free]| {
        let [node, state, agent, driver, faulty, reset] = std::mem::take(&mut node_cells);
        [node, state, agent, driver, faulty, reset, model, fit, free]
    });
    rows.collect()
}

fn resource_cells(member: &Member, resource: &Resource) -> [String; 3] {
    let known = |count: Option<usize>| match count {
        Some(count) if member.current => count.to_string(),
        _ => "?".to_owned(),
    };
    // Under mixed insert every resource has the same model of chip.
    let same_model = member.resources.iter().filter(|other| other.model == resource.model);
    let model = if resource.model.is_empty() || same_model.count() > 1 {
        resource.name.rsplit('/').next().unwrap_or_default()
    } else {
        &resource.model
    };
    let fit = format!("{}/{}", known(Some(resource.fit)), resource.chips);
    [short_cell(model), fit, known(resource.free)]
}

fn short_cell(text: &str) -> String {
    match text.chars().count() {
        0 => "-".to_owned(),
        1..=MAX_CELL_CHARACTERS => text.to_owned(),
        _ => text.chars().take(MAX_CELL_CHARACTERS - 1).chain(['…']).collect(),
    }
}
