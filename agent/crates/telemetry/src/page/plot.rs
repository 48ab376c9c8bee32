//! The small plots of a chip's recent readings, as inline SVG.

use std::fmt::Write;
use std::time::Duration;

use maud::{Markup, html};
use npu_agent_history::Point;

const SPAN_MS: u64 = 10 * 60 * 1000;
/// The size of a plot in SVG units. The style stretches it to the width of the card.
const WIDTH: u64 = 120;
const HEIGHT: f64 = 40.0;
/// A node with more chips than this gets coarser plots, to keep its page small.
const CHIPS_IN_DETAIL: usize = 32;
/// The history keeps a point about every 5 s.
const SHORTEST_GAP: Duration = Duration::from_secs(10);
/// Every chip has the same scale, so that a hot one stands out from its neighbours.
const CELSIUS_SCALE: (f64, f64) = (20.0, 110.0);

/// What the plots of one page share.
pub struct TimeAxis {
    now_ms: u64,
    /// The readings within one step are drawn as their mean.
    step_ms: u64,
    /// A line is broken between two readings that are further apart than this.
    gap_ms: u64,
}

/// One chip's plots. A reading that the chip has not given lately has an empty one.
pub struct Plots {
    pub load: Markup,
    pub temperature: Markup,
    pub clock: Markup,
    /// The present clock, which the status does not have.
    pub megahertz: Option<f64>,
}

struct Series {
    name: &'static str,
    unit: &'static str,
    /// The values at the bottom and at the top of the plot.
    scale: (f64, f64),
    value: fn(&Point) -> Option<f64>,
}

/// Times and values with no gap between them.
type Run = Vec<(u64, f64)>;

impl TimeAxis {
    pub fn new(now_ms: u64, chips: usize, poll_interval: Duration) -> Self {
        let steps = if chips <= CHIPS_IN_DETAIL { 60 } else { 20 };
        let gap_ms = SHORTEST_GAP.max(poll_interval * 3).as_millis() as u64;
        Self { now_ms, step_ms: SPAN_MS / steps, gap_ms }
    }

    fn x(&self, unix_ms: u64) -> u64 {
        WIDTH.saturating_sub(self.now_ms.saturating_sub(unix_ms) * WIDTH / SPAN_MS)
    }

    fn runs(&self, points: &[Point], series: &Series) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        let mut previous_ms: Option<u64> = None;
        for point in points {
            let is_recent = self.now_ms.abs_diff(point.unix_ms) <= SPAN_MS;
            let Some(value) = (series.value)(point).filter(|_| is_recent) else {
                previous_ms = None;
                continue;
            };
            // The wall clock can be set back, and a line must not run backwards.
            let follows = previous_ms
                .and_then(|previous| point.unix_ms.checked_sub(previous))
                .is_some_and(|distance| distance <= self.gap_ms);
            match runs.last_mut() {
                Some(run) if follows => run.push((point.unix_ms, value)),
                _ => runs.push(vec![(point.unix_ms, value)]),
            }
            previous_ms = Some(point.unix_ms);
        }
        runs
    }

    /// The `d` attribute, with one subpath for each run.
    fn path(&self, runs: &[Run], (bottom, top): (f64, f64)) -> String {
        let mut path = String::new();
        for run in runs {
            let steps = run.chunk_by(|a, b| a.0 / self.step_ms == b.0 / self.step_ms);
            for (index, step) in steps.enumerate() {
                let mean = step.iter().map(|(_, value)| value).sum::<f64>() / step.len() as f64;
                let y = HEIGHT * (1.0 - ((mean - bottom) / (top - bottom)).clamp(0.0, 1.0));
                if index == 0 {
                    let _ = write!(path, "M{} {y:.0}", self.x(step[0].0));
                }
                // A line of no length is drawn as a dot, so a lone reading shows too.
                let _ = write!(path, " {} {y:.0}", self.x(step[step.len() - 1].0));
            }
        }
        path
    }

    fn plot(&self, points: &[Point], series: &Series) -> Markup {
        let runs = self.runs(points, series);
        html! {
            svg.plot viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none"
                role="img" aria-label=(in_words(&runs, series)) {
                path d=(self.path(&runs, series.scale)) {}
            }
        }
    }
}

impl Plots {
    pub fn new(points: &[Point], axis: &TimeAxis) -> Self {
        let clocks = points.iter().flat_map(|point| [point.megahertz, point.rated_megahertz]);
        let top_clock = clocks.flatten().fold(1.0, f64::max);
        let plot = |name, unit, scale, value: fn(&Point) -> Option<f64>| {
            axis.plot(points, &Series { name, unit, scale, value })
        };
        let latest = points.last().filter(|last| axis.now_ms.abs_diff(last.unix_ms) <= axis.gap_ms);
        Self {
            load: plot("Load", "%", (0.0, 100.0), |point| point.load_percent),
            temperature: plot("Temperature", " °C", CELSIUS_SCALE, |point| point.celsius),
            clock: plot("Clock", " MHz", (0.0, top_clock), |point| point.megahertz),
            megahertz: latest.and_then(|point| point.megahertz),
        }
    }
}

/// What a screen reader says in place of a plot.
fn in_words(runs: &[Run], Series { name, unit, .. }: &Series) -> String {
    let values = || runs.iter().flatten().map(|(_, value)| *value);
    let range = match values().reduce(f64::min).zip(values().reduce(f64::max)) {
        Some((lowest, highest)) => format!("{lowest:.0} to {highest:.0}{unit}"),
        None => "no readings".to_owned(),
    };
    let gaps = if runs.len() > 1 { ", with gaps" } else { "" };
    format!("{name} in the last 10 minutes: {range}{gaps}")
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW_MS: u64 = 1_800_000_000_000;

    fn loads(readings: impl IntoIterator<Item = (u64, Option<f64>)>) -> Vec<Point> {
        let point = |(seconds_ago, load_percent): (u64, _)| Point {
            unix_ms: NOW_MS - seconds_ago * 1000,
            load_percent,
            ..Point::default()
        };
        readings.into_iter().map(point).collect()
    }

    fn plots(points: &[Point], chips: usize) -> Plots {
        Plots::new(points, &TimeAxis::new(NOW_MS, chips, Duration::from_secs(1)))
    }

    #[test]
    fn a_silence_or_a_missing_reading_breaks_the_line_and_is_not_drawn_as_zero() {
        let (full, half) = (Some(100.0), Some(50.0));
        let points = loads([(600, full), (590, full), (300, half), (290, None), (280, half)]);
        let plots = plots(&points, 8);
        let load = plots.load.into_string();
        assert!(load.contains(r#"d="M0 0 0 0 2 0M60 20 60 20M64 20 64 20""#), "{load}");
        assert!(load.contains("50 to 100%, with gaps"), "{load}");
        let clock = plots.clock.into_string();
        assert!(clock.contains(r#"d="""#) && clock.contains("no readings"), "{clock}");
    }

    #[test]
    fn a_large_nodes_plots_are_small() {
        let points = loads((0..120).rev().map(|step| (step * 5, Some(step as f64 / 2.0))));
        let size = |chips| plots(&points, chips).load.into_string().len();
        assert!(size(160) < 320 && size(160) < size(16), "{} and {}", size(160), size(16));
    }
}
