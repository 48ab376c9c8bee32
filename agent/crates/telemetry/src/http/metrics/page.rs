//! Gathers series for one scrape, as Prometheus's text. They are made afresh each time, so none can
//! go stale.
//!
//! A chip's hundred series repeat the same seven labels. Client libraries copy and escape those for
//! each series, which takes most of a scrape's time.

use std::borrow::Cow;
use std::fmt::Write;

use npu_agent_model::Latency;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4";

/// About what a 910B takes.
const BYTES_PER_CHIP: usize = 28 << 10;

pub type Labels<'a> = [(&'a str, &'a str)];

/// Labels as they stand on the page: escaped and in braces, or empty.
pub struct LabelText(String);

impl LabelText {
    pub fn of<'a>(labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut text = String::with_capacity(256);
        for (name, value) in labels {
            text.push(if text.is_empty() { '{' } else { ',' });
            text.push_str(name);
            text.push_str("=\"");
            if value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
                text.push_str(
                    &value.replace('\\', r"\\").replace('\n', r"\n").replace('"', r#"\""#),
                );
            } else {
                text.push_str(value);
            }
            text.push('"');
        }
        if !text.is_empty() {
            text.push('}');
        }
        Self(text)
    }
}

pub struct Page {
    text: String,
    /// The name and lines of each family that may get more. There are a few dozen at most.
    open: Vec<(Cow<'static, str>, String)>,
}

impl Page {
    pub fn for_chips(count: usize) -> Self {
        Self { text: String::with_capacity(BYTES_PER_CHIP * (count + 1)), open: Vec::new() }
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str, labels: &Labels, value: f64) {
        self.labelled_gauge(name.into(), help, &LabelText::of(labels.iter().copied()), value);
    }

    pub fn labelled_gauge(
        &mut self,
        name: Cow<'static, str>,
        help: &'static str,
        labels: &LabelText,
        value: f64,
    ) {
        line(self.family(name.clone(), help, "gauge"), [&name, ""], labels, value);
    }

    pub fn counter(&mut self, name: &'static str, help: &'static str, labels: &Labels, value: f64) {
        line(
            self.family(name.into(), help, "counter"),
            [name, ""],
            &LabelText::of(labels.iter().copied()),
            value,
        );
    }

    pub fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &Labels,
        of: &Latency,
    ) {
        let family = self.family(name.into(), help, "histogram");
        let bounded = of.buckets().map(|(bound, count)| (bound.to_string(), count));
        for (bound, count) in bounded.chain([("+Inf".to_owned(), of.calls)]) {
            let labels = LabelText::of(labels.iter().copied().chain([("le", bound.as_str())]));
            line(family, [name, "_bucket"], &labels, count as f64);
        }
        let labels = LabelText::of(labels.iter().copied());
        line(family, [name, "_sum"], &labels, of.seconds);
        line(family, [name, "_count"], &labels, of.calls as f64);
    }

    fn family(&mut self, name: Cow<'static, str>, help: &'static str, kind: &str) -> &mut String {
        let at = self.open.iter().rposition(|(known, _)| *known == name).unwrap_or_else(|| {
            let mut lines = String::with_capacity(2048);
            lines.extend(["# HELP ", &name, " ", help, "\n# TYPE ", &name, " ", kind, "\n"]);
            self.open.push((name, lines));
            self.open.len() - 1
        });
        &mut self.open[at].1
    }

    /// The families so far must get no more series. This keeps the page from being in memory twice.
    pub fn close_families(&mut self) {
        self.text.extend(self.open.drain(..).map(|(_, lines)| lines));
    }

    pub fn text(mut self) -> String {
        self.close_families();
        self.text
    }
}

fn line(family: &mut String, [name, suffix]: [&str; 2], labels: &LabelText, value: f64) {
    family.extend([name, suffix, &labels.0, " "]);
    // Most are whole numbers, which print several times faster.
    let whole = value as i32;
    let _ = match f64::from(whole) == value {
        true => writeln!(family, "{whole}"),
        false => writeln!(family, "{value}"),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_stay_together_and_outside_text_stays_inside_its_quotes() {
        let mut page = Page::for_chips(0);
        page.gauge("b", "B", &[("pod", "x\"} 1\nforged{a=\"\\")], 0.5);
        page.counter("a_total", "A", &[], 5_000_000_000.0);
        page.gauge("b", "", &[("pod", ""), ("id", "é")], -1.0);
        let expected = r#"# HELP b B
# TYPE b gauge
b{pod="x\"} 1\nforged{a=\"\\"} 0.5
b{pod="",id="é"} -1
# HELP a_total A
# TYPE a_total counter
a_total 5000000000
"#;
        assert_eq!(page.text(), expected);
    }
}
