//! One chip on the page: its card, and the reasons for its verdict.

use std::time::Duration;

use maud::{Markup, html};
use npu_agent_model::{PodName, format_duration, pods};

use super::plot::Plots;
use crate::status::table::state;
use crate::status::{Chip, ChipState, Reason};

pub fn card(chip: &Chip, plots: &Plots) -> Markup {
    let readings = &chip.readings;
    let load = readings.utilization_percent.map(|percent| format!("{percent:.0}%"));
    let clock = plots.megahertz.map(|megahertz| format!("{megahertz:.0} MHz"));
    let memory = readings.memory_used_mib.zip(readings.memory_total_mib).map(|(used, total)| {
        (format!("{:.1} / {:.0} GiB", used / 1024.0, total / 1024.0), used / total.max(1.0))
    });
    let celsius = readings.celsius.map(|degrees| format!("{degrees:.0} °C"));
    let watts = readings.watts.map(|watts| format!("{watts:.0} W"));
    html! {
        article.chip id=(chip.id) data-tone=(tone(chip)) {
            div.row {
                h3 { (chip.id) }
                @if chip.reasons.is_empty() {
                    span.verdict { (verdict(chip)) }
                } @else {
                    a.verdict href={ "#why-" (chip.id) } { (verdict(chip)) }
                }
            }
            p.model { (chip.model) @if let Some(node) = chip.numa_node { " · NUMA " (node) } }
            (reading("Load", load)) (plots.load)
            (reading("Temperature", celsius)) (plots.temperature)
            (reading("Clock", clock)) (plots.clock)
            (gauge("Memory", memory))
            (reading("Power", watts))
            @if let Some(count) = chip.nearest_counts().first() { p.count { (count.text) } }
            div.pods {
                @for pod in pods(&chip.pods) { p.pod { (pod.to_string()) } }
                @if chip.pods.is_empty() { p.quiet { "No known pod" } }
                @for lease in &chip.leases { p.pod.quiet { (lease.describe()) } }
            }
            @for vnpu in &chip.vnpus {
                @let load = vnpu.utilization_percent.map(|percent| format!("{percent:.0}%"));
                div.pods {
                    p.pod { b { (vnpu.id) } }
                    (reading(&vnpu.template, load))
                    @for pod in pods(&vnpu.pods) { p.pod { (pod.to_string()) } }
                }
            }
        }
    }
}

/// A link to the chip's reasons. It goes at the top of the page, since a large node's chips do not
/// fit on one screen.
pub fn shortcut(chip: &Chip) -> Markup {
    html! {
        @if !chip.reasons.is_empty() {
            a.verdict href={ "#why-" (chip.id) } data-tone=(tone(chip)) {
                (chip.id) " " (verdict(chip))
            }
        }
    }
}

pub fn reasons(chip: &Chip, pods_to_move: &[PodName]) -> Markup {
    html! {
        @if !chip.reasons.is_empty() {
            section.notice id={ "why-" (chip.id) } data-tone=(tone(chip)) {
                h2 { (chip.id) " is " (verdict(chip)) }
                ul { @for reason in &chip.reasons { (reason_item(reason)) } }
                @for pod in pods_to_move {
                    p { "Kubelet will not evict " (pod.to_string()) "; move it yourself." }
                }
            }
        }
    }
}

fn reason_item(reason: &Reason) -> Markup {
    let age = format_duration(Duration::from_secs(reason.age_seconds)).to_string();
    html! {
        li {
            p {
                b { (reason.kind) }
                @if let Some(fault) = &reason.code { " " code { (fault) } }
                @if let Some(level) = &reason.level { " (" (level) ")" }
                ": " (reason.meaning)
            }
            p.quiet {
                "Began " time datetime=(reason.since) title=(reason.since) { (age) " ago" } "; "
                (with_commands(&reason.way_out))
            }
            p.quiet { "To do: " (with_commands(&reason.advice)) }
        }
    }
}

/// Commands stand between backticks, so every second part is one.
fn with_commands(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn verdict(chip: &Chip) -> String {
    state(chip).to_lowercase()
}

/// The `data-tone` attribute, by which the style picks a colour.
fn tone(chip: &Chip) -> &'static str {
    match chip.state() {
        ChipState::Healthy => "good",
        ChipState::Degraded => "warn",
        ChipState::Cordoned
        | ChipState::Paused
        | ChipState::Resetting
        | ChipState::Testing
        | ChipState::Withheld => "held",
        ChipState::Faulty | ChipState::Separated => "bad",
    }
}

/// `value` is the text, and how full the bar is from 0 to 1.
/// A missing reading has a dash and no bar, so that it cannot pass for zero.
fn gauge(name: &str, value: Option<(String, f64)>) -> Markup {
    let (text, share) = value.unzip();
    html! {
        (reading(name, text))
        div.bar {
            @if let Some(share) = share { meter value=(format!("{share:.2}")) aria-label=(name) {} }
        }
    }
}

fn reading(name: &str, text: Option<String>) -> Markup {
    html! { p.row { span.quiet { (name) } span { (text.as_deref().unwrap_or("–")) } } }
}
