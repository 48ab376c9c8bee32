//! A chip's RoCE port, which DCMI says little about: `hccn_tool` and `/etc/hccn.conf`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::degradation::{Call, OptionalCalls};
use super::hccn_tool::{Tool, bandwidth, field, link_up, number, value};
use super::mutex::lock;
use super::optics;
use crate::{Group, Host, PhysicalId, Quantity};

const MAX_COUNTERS: usize = 256;
const ANSWER_MAX_AGE: Duration = Duration::from_secs(1);
/// The traffic and the links' health both need the output of `-link_stat`. One thread reads them in
/// either order, with other groups between. The first leaves its output for the other, under the
/// other's key.
const HISTORY_FOR_TRAFFIC: &str = "-link_stat for traffic";
const HISTORY_FOR_HEALTH: &str = "-link_stat for health";
const HISTORY_MAX_AGE: Duration = Duration::from_secs(10);
/// A reset restarts the count of link-ups, so an equal count does not prove the same link for ever.
const SPEED_MAX_AGE: Duration = Duration::from_secs(600);

/// The earlier answers for one chip that can save a run of the tool.
#[derive(Default)]
pub struct Answers {
    /// The output from the latest health check, by query. A metrics sample taken just afterwards
    /// reuses each output once. The health check itself always runs the tool.
    outputs: Mutex<BTreeMap<&'static str, (Instant, String)>>,
    speed: Mutex<Option<Speed>>,
}

/// A port's speed is negotiated when its link comes up, so it holds until the link next does.
#[derive(Clone, Copy)]
struct Speed {
    megabits: f64,
    /// How often the link had come up when the speed was read.
    link_ups: f64,
    read_at: Instant,
}

/// The chip's address in `/etc/hccn.conf`. Only IPv4 is read.
pub fn configured_address(host: &Host, chip: PhysicalId) -> Option<IpAddr> {
    value(&host.read("/etc/hccn.conf")?, &format!("address_{chip}"), '=')?.parse().ok()
}

pub fn sample(tool: &mut Tool, chip: PhysicalId, answers: &Answers, group: Group) {
    let mut port = Port { tool, chip, answers };
    match group {
        Group::Network => port.health(),
        Group::Traffic => port.traffic(),
        Group::Roce => port.counters(),
        Group::Optical => port.optics(),
        _ => {}
    }
}

/// Reads how often the port has gone down.
pub fn count_downs(tool: &mut Tool, chip: PhysicalId, answers: &Answers, calls: &OptionalCalls) {
    let parse = |text: &str| link_count(text, "link down count");
    let downs = take_history(answers, HISTORY_FOR_HEALTH).and_then(|text| parse(&text));
    let downs = downs.or_else(|| {
        let line = format!("-i {chip} -link_stat -g");
        tool.ask_optional((calls, Call::LinkDowns), "-link_stat", &line, |text| {
            lock(&answers.outputs).insert(HISTORY_FOR_TRAFFIC, (Instant::now(), text.to_owned()));
            parse(text)
        })
    });
    tool.sample.values.extend(downs.map(|downs| (Quantity::LinkDowns, downs)));
}

fn take_history(answers: &Answers, key: &str) -> Option<String> {
    let (kept_at, text) = lock(&answers.outputs).remove(key)?;
    (kept_at.elapsed() < HISTORY_MAX_AGE).then_some(text)
}

/// The line starts with the chip's id, which drivers spell differently.
fn link_count(text: &str, name: &str) -> Option<f64> {
    number(text.lines().find(|line| line.contains(name))?.split_once(':')?.1.trim())
}

fn link(text: &str) -> Option<f64> {
    link_up(value(text, "link status", ':')?)
}

struct Port<'a, 'chip> {
    tool: &'a mut Tool<'chip>,
    chip: PhysicalId,
    answers: &'a Answers,
}

impl Port<'_, '_> {
    fn ask<T>(&mut self, query: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        self.tool.ask(query, &format!("-i {} {query} -g", self.chip), parse)
    }

    fn note(&mut self, field: &str, lane: Option<usize>, value: Option<f64>) {
        self.tool.sample.note(field, lane, None, value);
    }

    fn ask_and_keep<T>(&mut self, query: &'static str, parse: fn(&str) -> Option<T>) -> Option<T> {
        let answers = self.answers;
        self.ask(query, |text| {
            lock(&answers.outputs).insert(query, (Instant::now(), text.to_owned()));
            parse(text)
        })
    }

    fn reuse_or_ask<T>(&mut self, query: &str, parse: fn(&str) -> Option<T>) -> Option<T> {
        let kept = lock(&self.answers.outputs)
            .remove(query)
            .filter(|(at, _)| at.elapsed() < ANSWER_MAX_AGE);
        kept.and_then(|(_, text)| parse(&text)).or_else(|| self.ask(query, parse))
    }

    fn health(&mut self) {
        let up = self.ask_and_keep("-link", link).map(|up| (Quantity::LinkUp, up));
        let packets = self.ask_and_keep("-stat", |text| {
            let sum = field(text, "roce_rx_all_pkt_num")? + field(text, "roce_tx_all_pkt_num")?;
            Some((Quantity::NetworkPackets, sum))
        });
        self.tool.sample.values.extend(up.into_iter().chain(packets));
    }

    fn traffic(&mut self) {
        let status = self.reuse_or_ask("-link", link).unwrap_or(-1.0);
        self.note("link_status", None, Some(status));
        let (answers, parse) = (self.answers, |text: &str| link_count(text, "link up count"));
        let ups = take_history(answers, HISTORY_FOR_TRAFFIC).and_then(|text| parse(&text));
        let ups = ups.or_else(|| {
            self.ask("-link_stat", |text| {
                lock(&answers.outputs)
                    .insert(HISTORY_FOR_HEALTH, (Instant::now(), text.to_owned()));
                parse(text)
            })
        });
        let speed = self.speed(ups.filter(|_| status == 1.0));
        self.note("megabits", None, speed);
        self.note("link_ups", None, ups);
        for (field, rate) in self.ask("-bandwidth", bandwidth).into_iter().flatten() {
            self.note(field, None, Some(rate));
        }
    }

    /// `link_ups` is `None` unless the link is known to be up.
    fn speed(&mut self, link_ups: Option<f64>) -> Option<f64> {
        let known = *lock(&self.answers.speed);
        if let Some(known) = known
            && Some(known.link_ups) == link_ups
            && known.read_at.elapsed() < SPEED_MAX_AGE
        {
            return Some(known.megabits);
        }
        // A port that is down has no speed, which is no error.
        let megabits = self.ask("-speed", |text| value(text, "Speed", ':').map(number)).flatten();
        *lock(&self.answers.speed) = megabits.zip(link_ups).map(|(megabits, link_ups)| Speed {
            megabits,
            link_ups,
            read_at: Instant::now(),
        });
        megabits
    }

    fn counters(&mut self) {
        let counters = self.reuse_or_ask("-stat", |text| {
            let pairs = text.lines().filter_map(|line| {
                let (name, count) = line.split_once(':')?;
                Some((name.trim().to_owned(), count.trim().parse::<u64>().ok()?))
            });
            Some(BTreeMap::from_iter(pairs.take(MAX_COUNTERS))).filter(|all| !all.is_empty())
        });
        for (name, count) in counters.unwrap_or_default() {
            self.note(&name, None, Some(count as f64));
        }
    }

    fn optics(&mut self) {
        let Some(text) = self.ask("-optical", |text| Some(text.to_owned())) else { return };
        let module = optics::of_roce_port(&text);
        let fitted = module.as_ref().map(|module| f64::from(module.present));
        self.tool.sample.optics.extend(module);
        self.note("optical_fitted", None, fitted);
        self.note("optical_millivolts", None, field(&text, "Vcc"));
        self.note("optical_celsius", None, field(&text, "temperature"));
        for lane in 0..4 {
            self.note("optical_tx_mw", Some(lane), field(&text, &format!("Tx Power{lane}")));
            self.note("optical_rx_mw", Some(lane), field(&text, &format!("Rx Power{lane}")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ascend::fuzz::sample_from;

    #[test]
    fn metrics_reuse_a_young_answer_once_and_the_health_check_never() {
        let answers = Answers::default();
        let read = |group, status: &str| {
            let output = format!("link status: {status}\n");
            let sample = sample_from(&[("-link", &output)], |tool| {
                sample(tool, PhysicalId(0), &answers, group)
            });
            let shown = sample.details.iter().find(|detail| detail.field == "link_status");
            sample.get(Quantity::LinkUp).or(shown.map(|detail| detail.value))
        };
        let set_time = |at| lock(&answers.outputs).get_mut("-link").unwrap().0 = at;
        let young = Instant::now() + Duration::from_secs(3600);

        assert_eq!(read(Group::Network, "UP"), Some(1.0));
        set_time(young);
        assert_eq!(read(Group::Network, "DOWN"), Some(0.0));
        set_time(young);
        assert_eq!(read(Group::Traffic, "UP"), Some(0.0));
        assert_eq!(read(Group::Traffic, "UP"), Some(1.0));
        read(Group::Network, "DOWN");
        set_time(Instant::now() - ANSWER_MAX_AGE);
        assert_eq!(read(Group::Traffic, "UP"), Some(1.0));
    }

    #[test]
    fn the_speed_is_read_again_only_after_the_link_has_been_down() {
        let answers = Answers::default();
        let read = |status: &str, ups: u32, megabits: u32| {
            let link = format!("link status: {status}\n");
            let history = format!("[devid 0]link up count : {ups}\n");
            let speed = format!("Speed: {megabits} Mb/s\n");
            let outputs = [("-link", &link), ("-link_stat", &history), ("-speed", &speed)];
            let sample =
                sample_from(&outputs, |tool| sample(tool, PhysicalId(0), &answers, Group::Traffic));
            let shown = sample.details.iter().find(|detail| detail.field == "megabits");
            shown.map(|detail| detail.value)
        };
        assert_eq!(read("UP", 1, 200), Some(200.0));
        assert_eq!(read("UP", 1, 100), Some(200.0));
        assert_eq!(read("UP", 2, 100), Some(100.0));
        assert_eq!(read("DOWN", 2, 0), Some(0.0));
        assert_eq!(read("UP", 2, 50), Some(50.0));
    }
}
