//! The page around the chips. `html!` escapes everything but `PreEscaped`, which is used only for
//! the embedded style and script, and for what it has escaped already.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use npu_agent_engine::clock::unix_time;
use npu_agent_history::History;
use npu_agent_model::printable;
use npu_hal::DeviceId;

use super::assets::{SCRIPT, STYLE};
use super::chip;
use super::plot::{Plots, TimeAxis};
use super::timeline::Timeline;
use crate::status::{Chip, Status};

/// What the page of a running agent is made from.
pub struct Contents {
    pub status: Status,
    /// The plots take their readings from here, one chip at a time.
    pub history: History,
    pub timeline: Arc<Timeline>,
    pub poll_interval: Duration,
}

pub fn running(Contents { status, history, timeline, poll_interval }: &Contents) -> Markup {
    let now_ms = unix_time().as_millis() as u64;
    let axis = TimeAxis::new(now_ms, status.chips.len(), *poll_interval);
    let card = |chip: &Chip| {
        chip::card(chip, &Plots::new(&history.recent(&DeviceId(chip.id.clone())), &axis))
    };
    let offered = status.chips.iter().filter(|chip| chip.offered).count();
    let headline = match status.chips.len() {
        0 => "No chips are known".to_owned(),
        1 => format!("{offered} of 1 chip offered"),
        total => format!("{offered} of {total} chips offered"),
    };
    let board = status.chips.iter().find_map(|chip| chip.board.clone());
    let driver = status.driver_version.as_ref().map(|version| format!("driver {version}"));
    let agent = format!("npu-agent {}", status.version);
    let facts: Vec<_> = board.into_iter().chain(driver).chain([agent]).collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for chip in &status.chips {
        groups.entry(chip.wiring_group).or_default().push(chip);
    }
    let content = html! {
        nav { @for chip in &status.chips { (chip::shortcut(chip)) } }
        (problems(status.ready, &status.problems))
        div {
            @if let Some(host) = status.host.as_ref().filter(|host| host.has_alarms()) {
                section.notice data-tone="warn" { @for line in host.lines() { p { (line) } } }
            }
        }
        div.groups { @for (number, chips) in &groups { (group(*number, chips, card)) } }
        p.quiet.caption { @if !groups.is_empty() { "The plots show the last 10 minutes." } }
        div { @for chip in &status.chips { (chip::reasons(chip, &status.pods_to_move(chip))) } }
        div {
            @if !status.evictions.is_empty() {
                section.notice data-tone="warn" {
                    h2 { "Evictions" }
                    ul { @for eviction in &status.evictions { li { (eviction.line()) } } }
                }
            }
        }
        (timeline.render(now_ms))
    };
    frame(&headline, &facts.join(" · "), content)
}

pub fn waiting(why: &str) -> Markup {
    frame("Waiting to start", "npu-agent", problems(false, &[why.to_owned()]))
}

fn frame(headline: &str, facts: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (headline) " · npu-agent" }
                style { (PreEscaped(STYLE)) }
                noscript { meta http-equiv="refresh" content="5"; }
            }
            body {
                p id="silence" role="alert" hidden {}
                main {
                    header {
                        div { h1 { (headline) } p { (printable(facts)) } }
                        a href="metrics" { "Metrics" }
                    }
                    (PreEscaped(printable(&content.into_string())))
                }
                script type="module" { (PreEscaped(SCRIPT)) }
            }
        }
    }
}

fn problems(ready: bool, problems: &[String]) -> Markup {
    html! {
        div {
            @if !problems.is_empty() {
                section.notice data-tone=(if ready { "warn" } else { "bad" }) {
                    h2 { @if ready { "Problems" } @else { "The agent is not ready" } }
                    ul { @for problem in problems { li { (problem) } } }
                }
            }
        }
    }
}

fn group(number: Option<u32>, chips: &[&Chip], card: impl Fn(&Chip) -> Markup) -> Markup {
    html! {
        section.group data-chips=(chips.len()) {
            h2 {
                @match number {
                    Some(number) => { "Interconnect group " (number) }
                    None => { "No known interconnect" }
                }
            }
            div.chips { @for chip in chips { (card(chip)) } }
        }
    }
}
