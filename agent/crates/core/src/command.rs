//! What an operator can ask for.

use npu_hal::{Device, DeviceId};
use serde::{Deserialize, Serialize};

use super::memory::Cordon;
use super::{BackendKind, Cause, Core, Impact, Rule, Timestamp, pods, format_duration};
use npu_agent_model::excerpt;

const MAX_NOTE_CHARACTERS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Cordon { note: Option<String> },
    Uncordon,
    Release,
    Reset,
}

/// By its id in any letter case, or under the `primary` driver by its physical id too.
pub fn is_called(device: &Device, name: &str, primary: Option<BackendKind>) -> bool {
    let numbered = primary.is_none_or(|it| it == device.backend);
    device.id.0.eq_ignore_ascii_case(name) || numbered && name.parse() == Ok(device.physical.0)
}

impl Core {
    fn find(&self, name: &str) -> Result<DeviceId, String> {
        let name = name.trim();
        let mut chips: Vec<_> = self.chips.values().map(|chip| &chip.device).collect();
        chips.sort_by_key(|device| super::order(device));
        let named = chips.iter().filter(|it| is_called(it, name, self.leading_driver()));
        let valid = chips.iter().map(|device| device.id.0.as_str()).collect::<Vec<_>>().join(", ");
        match named.collect::<Vec<_>>()[..] {
            [device] => Ok(device.id.clone()),
            [] if chips.is_empty() => Err("no chips are known yet".to_owned()),
            [] => Err(format!("there is no chip {:?}; this node has {valid}", excerpt(name))),
            _ => Err(format!("{name} could be several chips; name one of {valid}")),
        }
    }

    /// Nobody will say when a claim ends once the node no longer serves claims.
    fn release_stranded(&mut self, id: &DeviceId) {
        let unheld = |id: &DeviceId| {
            self.chips.get(id).is_none_or(|chip| chip.occupancy.holders().is_empty())
        };
        let stranded = self.leases_on(id).filter(|lease| {
            let known = self.no_attribution.is_none() && !self.mode.serves(&lease.owner);
            known && lease.items.iter().all(|part| unheld(&part.chip))
        });
        let keys: Vec<_> = stranded.map(|lease| lease.key.clone()).collect();
        self.end_leases(|lease| keys.contains(&lease.key));
        if let Some(chip) = self.chips.get_mut(id).filter(|_| !keys.is_empty()) {
            chip.stranded = None;
        }
    }

    /// Returns what to tell the operator.
    pub fn act(&mut self, name: &str, action: Action, now: Timestamp) -> Result<String, String> {
        let id = self.find(name)?;
        let in_repair = self.repair.as_ref().is_some_and(|repair| repair.involves(&id));
        if matches!(action, Action::Release) {
            self.release_stranded(&id);
        }
        let chip = self.chips.get_mut(&id).ok_or("no such chip")?;
        let done = match action {
            Action::Cordon { note: Some(note) } if note.chars().count() > MAX_NOTE_CHARACTERS => {
                return Err(format!("a note has at most {MAX_NOTE_CHARACTERS} characters"));
            }
            Action::Cordon { note } => {
                let cordon = chip.record.cordon.get_or_insert(Cordon { since: now, note: None });
                cordon.note = note.filter(|note| !note.trim().is_empty()).or(cordon.note.take());
                let running = match &pods(chip.occupancy.holders())[..] {
                    [] => String::new(),
                    [pod] => format!(" Pod {pod} runs on."),
                    several => format!(" Its {} pods run on.", several.len()),
                };
                return Ok(format!("{id} is cordoned, and takes no new work.{running}"));
            }
            Action::Uncordon => {
                if chip.record.cordon.take().is_some() {
                    "is uncordoned"
                } else {
                    "was not cordoned"
                }
            }
            Action::Release if chip.contact.is_missing() && !in_repair => {
                self.chips.remove(&id);
                return Ok(format!(
                    "{id} is forgotten. If it comes back, it starts with a clean record."
                ));
            }
            Action::Release => {
                let counted = |cause: &Cause| {
                    matches!(
                        cause,
                        Cause::Escalation {
                            rule: Rule::Frequency | Rule::Repeat | Rule::Adopted,
                            ..
                        } | Cause::Awaiting { .. }
                    )
                };
                let separated = chip
                    .reasons(&self.policy, &self.timing, now.at)
                    .iter()
                    .any(|it| counted(&it.cause));
                chip.record.release();
                chip.contact.doubts.unbooted = None;
                if separated {
                    "is released, and its counts are cleared"
                } else {
                    "was not separated; its counts are cleared"
                }
            }
            Action::Reset => {
                let size = self
                    .begin_repair(&id, true, now)
                    .map_err(|why| format!("{id} cannot be reset: {why}"))?;
                let idle = format_duration(self.timing.reset_idle);
                return Ok(format!(
                    "The reset group of {id} ({size} in all) is withheld, and will be reset once it has stayed \
                     idle for {idle}. `npu-agent status --watch` follows it."
                ));
            }
        };
        let reasons = self.view(&self.chips[&id], now.at).reasons;
        let still = reasons.iter().find(|reason| reason.impact > Impact::Report);
        let still =
            still.map(|it| format!(" It is still withheld ({}: {}).", it.cause.kind(), it.cause));
        Ok(format!("{id} {done}.{}", still.unwrap_or_default()))
    }
}
