//! Builds the `prometheus` crate's metric families from values that are already known, and encodes
//! them.

use npu_agent_model::{Latency, printable};
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

/// Names and values, in the order in which they are shown.
pub type Labels<'a> = [(&'a str, &'a str)];

/// Each call adds one series. The first series of a name gives its family's help text, type and
/// position.
#[derive(Default)]
pub struct Families {
    families: Vec<MetricFamily>,
    /// The labels of series that have been encoded, with the next to use last. The crate wants two
    /// `String`s for each label, and most series repeat the labels of one in the family before.
    spare_labels: Vec<Vec<LabelPair>>,
}

impl Families {
    pub fn gauge(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(without_negative_zero(value));
        let mut metric = self.labelled(labels);
        metric.set_gauge(gauge);
        self.add(name, help, MetricType::GAUGE, metric);
    }

    pub fn counter(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        let mut counter = Counter::default();
        counter.set_value(without_negative_zero(value));
        let mut metric = self.labelled(labels);
        metric.set_counter(counter);
        self.add(name, help, MetricType::COUNTER, metric);
    }

    /// The probe sends counts for each bucket, and not single observations, so these cannot go
    /// through a [`prometheus::Histogram`].
    pub fn histogram(&mut self, name: &str, help: &str, labels: &Labels, latency: &Latency) {
        let buckets = latency.buckets().map(|(upper_bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(upper_bound);
            bucket.set_cumulative_count(count);
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(latency.calls);
        histogram.set_sample_sum(latency.seconds);
        let mut metric = self.labelled(labels);
        metric.set_histogram(histogram);
        self.add(name, help, MetricType::HISTOGRAM, metric);
    }

    /// Appends the families to `text`, and forgets them. No later series may have one of their names.
    pub fn encode_into(&mut self, text: &mut String) -> prometheus::Result<()> {
        let outcome = TextEncoder::new().encode_utf8(&self.families, text);
        for mut family in self.families.drain(..).rev() {
            let labels = family.mut_metric().iter_mut().map(Metric::take_label);
            self.spare_labels.extend(labels.rev());
        }
        outcome
    }

    #[cfg(test)]
    pub fn into_vec(self) -> Vec<MetricFamily> {
        self.families
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, metric: Metric) {
        // A section has a few dozen families at most, so a search is fast enough.
        if let Some(family) = self.families.iter_mut().rfind(|family| family.name() == name) {
            family.mut_metric().push(metric);
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(vec![metric]);
        self.families.push(family);
    }

    /// A series with exactly these labels. Only what differs from the spare ones is allocated.
    fn labelled(&mut self, labels: &Labels) -> Metric {
        let mut pairs = self.spare_labels.pop().unwrap_or_default();
        pairs.resize_with(labels.len(), LabelPair::default);
        for (pair, &(name, value)) in pairs.iter_mut().zip(labels) {
            if pair.name() != name {
                pair.set_name(name.to_owned());
            }
            if pair.value() != value {
                pair.set_value(printable(value));
            }
        }
        Metric::from_label(pairs)
    }
}

/// The encoder would print a negative zero as `-0`.
fn without_negative_zero(value: f64) -> f64 {
    if value == 0.0 { 0.0 } else { value }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use npu_agent_model::Latencies;

    use super::*;

    fn text(families: &mut Families) -> String {
        let mut text = String::new();
        families.encode_into(&mut text).unwrap();
        text
    }

    #[test]
    fn families_stay_together_and_outside_text_stays_inside_its_quotes() {
        let mut families = Families::default();
        families.gauge("b", "B", &[("pod", "x\"} 1\nforged{a=\"\\")], 0.5);
        families.counter("a_total", "A", &[], 5_000_000_000.0);
        families.gauge("b", "", &[("pod", ""), ("id", "é")], -1.0);
        families.gauge("b", "", &[], -0.0);
        let expected = r#"# HELP b B
# TYPE b gauge
b{pod="x\"} 1 forged{a=\"\\"} 0.5
b{pod="",id="é"} -1
b 0
# HELP a_total A
# TYPE a_total counter
a_total 5000000000
"#;
        assert_eq!(text(&mut families), expected);
    }

    #[test]
    fn a_series_keeps_nothing_of_one_that_was_encoded_before() {
        let label_sets: [&Labels; 5] = [
            &[],
            &[("id", "0")],
            &[("id", "1"), ("pod", "a b")],
            &[("id", ""), ("pod", "a\nb")],
            &[("pod", "1"), ("id", "1"), ("port", "2")],
        ];
        for earlier in label_sets {
            for later in label_sets {
                let (mut used, mut new) = (Families::default(), Families::default());
                used.counter("a_total", "A", earlier, 1.0);
                text(&mut used);
                used.gauge("b", "B", later, 2.0);
                new.gauge("b", "B", later, 2.0);
                assert_eq!(text(&mut used), text(&mut new));
            }
        }
    }

    #[test]
    fn a_histogram_has_every_bucket_and_a_sum_and_a_count() {
        let mut latencies = Latencies::default();
        latencies.observe("health", Duration::from_millis(250));
        latencies.observe("health", Duration::from_secs(11));
        let mut families = Families::default();
        families.histogram("h", "H", &[("operation", "health")], &latencies.0["health"]);
        let expected = r#"# HELP h H
# TYPE h histogram
h_bucket{operation="health",le="0.001"} 0
h_bucket{operation="health",le="0.01"} 0
h_bucket{operation="health",le="0.1"} 0
h_bucket{operation="health",le="0.5"} 1
h_bucket{operation="health",le="2.5"} 1
h_bucket{operation="health",le="10"} 1
h_bucket{operation="health",le="+Inf"} 2
h_sum{operation="health"} 11.25
h_count{operation="health"} 2
"#;
        assert_eq!(text(&mut families), expected);
    }
}
