//! Gathers series for one scrape. They are made afresh each time, so none can go stale.

use std::borrow::Cow;
use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use crate::core::Latency;

pub type Labels<'a> = [(&'a str, &'a str)];

#[derive(Default)]
pub struct Page(BTreeMap<Cow<'static, str>, MetricFamily>);

impl Page {
    pub fn gauge(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        help: &str,
        labels: &Labels,
        value: f64,
    ) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(name.into(), help, MetricType::GAUGE, labels, Metric::from_gauge(gauge));
    }

    pub fn counter(&mut self, name: &'static str, help: &str, labels: &Labels, value: f64) {
        let (mut metric, mut counter) = (Metric::default(), Counter::default());
        counter.set_value(value);
        metric.set_counter(counter);
        self.add(name.into(), help, MetricType::COUNTER, labels, metric);
    }

    pub fn histogram(&mut self, name: &'static str, help: &str, labels: &Labels, of: &Latency) {
        let bucket = |(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let (mut metric, mut histogram) = (Metric::default(), Histogram::default());
        histogram.set_bucket(of.buckets().map(bucket).collect());
        histogram.set_sample_count(of.calls);
        histogram.set_sample_sum(of.seconds);
        metric.set_histogram(histogram);
        self.add(name.into(), help, MetricType::HISTOGRAM, labels, metric);
    }

    fn add(
        &mut self,
        name: Cow<'static, str>,
        help: &str,
        kind: MetricType,
        labels: &Labels,
        mut metric: Metric,
    ) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value((*value).to_owned());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let family = self.0.entry(name).or_insert_with_key(|name| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_string());
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }

    pub fn encode(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0.into_values().collect::<Vec<_>>())
    }
}
