//! Builds the `prometheus` crate's metric families from values that are already known.

use npu_agent_model::{Latency, printable};
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

/// Names and values, in the order in which they are shown.
pub type Labels<'a> = [(&'a str, &'a str)];

/// Each call adds one series. The first series of a name gives its family's help text, type and
/// position.
#[derive(Default)]
pub struct Families(Vec<MetricFamily>);

impl Families {
    pub fn gauge(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(without_negative_zero(value));
        let mut metric = labelled(labels);
        metric.set_gauge(gauge);
        self.add(name, help, MetricType::GAUGE, metric);
    }

    pub fn counter(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        let mut counter = Counter::default();
        counter.set_value(without_negative_zero(value));
        let mut metric = labelled(labels);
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
        let mut metric = labelled(labels);
        metric.set_histogram(histogram);
        self.add(name, help, MetricType::HISTOGRAM, metric);
    }

    pub fn into_vec(self) -> Vec<MetricFamily> {
        self.0
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, metric: Metric) {
        // A collector has a few dozen families at most, so a search is fast enough.
        if let Some(family) = self.0.iter_mut().rfind(|family| family.name() == name) {
            family.mut_metric().push(metric);
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(vec![metric]);
        self.0.push(family);
    }
}

fn labelled(labels: &Labels) -> Metric {
    let pairs = labels.iter().map(|&(name, value)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(printable(value));
        pair
    });
    Metric::from_label(pairs.collect())
}

/// The encoder would print a negative zero as `-0`.
fn without_negative_zero(value: f64) -> f64 {
    if value == 0.0 { 0.0 } else { value }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use npu_agent_model::Latencies;
    use prometheus::TextEncoder;

    use super::*;

    fn text(families: Families) -> String {
        TextEncoder::new().encode_to_string(&families.into_vec()).unwrap()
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
        assert_eq!(text(families), expected);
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
        assert_eq!(text(families), expected);
    }
}
