//! One chip: its sources of reasons, folded into a view.

use std::cmp::Reverse;
use std::sync::Arc;

use npu_hal::{Device, Error, Health, Sample};

use super::catalogue::Catalogue;
use super::contact::Contact;
use super::faults::Faults;
use super::{ChipView, Holder, Moment, Stamp, Timing};

pub struct Chip {
    pub device: Arc<Device>,
    pub contact: Contact,
    pub faults: Faults,
    /// Oldest first. Kubelets before 1.34 list finished pods too, so only the last one counts.
    holders: Vec<Holder>,
    sampled: Moment,
}

impl Chip {
    pub fn new(device: Device, now: Stamp) -> Self {
        Self {
            device: Arc::new(device),
            contact: Contact::new(now),
            faults: Faults::default(),
            holders: Vec::new(),
            sampled: now.at,
        }
    }

    pub fn checked(
        &mut self,
        health: Result<Health, Error>,
        table: &Catalogue,
        timing: &Timing,
        now: Stamp,
    ) {
        match health {
            Ok(Health::Present { alarm, codes }) => {
                // Without the list, no alarm at all still means that every fault has gone.
                if let Some(codes) = codes.ok().or_else(|| alarm.is_none().then(Vec::new)) {
                    self.faults.polled(&codes, alarm, table, now);
                }
                self.contact.present(alarm, self.faults.explain(alarm), timing, now);
            }
            Ok(Health::Gone) => self.contact.gone(timing, now),
            Err(error) => self.contact.failed(error.to_string()),
        }
    }

    /// A new probe asks for some facts only later, and the same chip still has them.
    pub fn redescribe(&mut self, mut device: Device) {
        let (old, new) = (&self.device.identity, &mut device.identity);
        if new.uuid == old.uuid {
            new.serial_number = new.serial_number.take().or_else(|| old.serial_number.clone());
            new.product = new.product.take().or_else(|| old.product.clone());
        }
        self.device = Arc::new(device);
    }

    pub fn sampled(&mut self, sample: &Sample, now: Moment) {
        if !sample.values.is_empty() {
            self.sampled = now;
        }
    }

    /// When the chip's readings will count as having stopped.
    pub fn readings_stop_at(&self, timing: &Timing) -> Moment {
        self.sampled + timing.poll_interval * 5 + timing.answer_timeout
    }

    pub fn held_by(&mut self, listed: Vec<Holder>) {
        self.holders.retain(|known| listed.contains(known));
        for holder in listed {
            if !self.holders.contains(&holder) {
                self.holders.push(holder);
            }
        }
    }

    pub fn view(&self, table: &Catalogue, timing: &Timing) -> ChipView {
        let faults = self.faults.reasons(table, timing.recovery_delay);
        let mut reasons: Vec<_> = self.contact.reasons().chain(faults).collect();
        reasons.sort_by_key(|it| Reverse((it.impact, it.cause.graded().map(|(_, level)| level))));
        ChipView {
            device: self.device.clone(),
            reasons,
            answer: self.contact.answer(),
            holder: self.holders.last().cloned(),
        }
    }
}
