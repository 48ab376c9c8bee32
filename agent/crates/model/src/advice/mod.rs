//! What a person should do about a reason or a fault code. The agent never acts on this.

mod situation;
#[cfg(test)]
mod tests;

use npu_hal::{CommonFault, FaultCode};
pub use situation::Situation;
use situation::{Job, Reset};

use crate::alarm::Source;
use crate::codes::JOB_HUNG;
use crate::degradation::Degradation;
use crate::fault_table::{self, Suspect};
use crate::level::{Impact, Level};
use crate::reason::{Cause, EndCondition, Reason, Rule};

#[derive(Clone, Debug, PartialEq)]
pub struct Advice {
    /// The first step that needs a person, if any does.
    pub remedy: Remedy,
    /// Every step, in words. It comes from a fixed set, and has commands between backticks.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Remedy {
    None,
    Wait,
    RestartJob,
    Reset,
    PowerCycle,
    CheckCable,
    CheckCooling,
    CheckSlot,
    ReplaceCard,
    Release,
    Investigate,
}

impl Remedy {
    /// Its name in `status`. Programs depend on it, so it never changes.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

type Step = (Remedy, &'static str);

const NOTHING: Step = (Remedy::None, "nothing, unless it keeps coming back");
const OVER: Step = (Remedy::Wait, "wait, since the fault is over");
const WAIT_FOR_RESET: Step = (Remedy::Wait, "wait for the reset to end");
const CHECK_CABLE: Step =
    (Remedy::CheckCable, "check the link's cable and optical modules, if any, and its other end");
const CHECK_COOLING: Step =
    (Remedy::CheckCooling, "check the cooling: fans, air flow and inlet temperature");
const CHECK_SLOT: Step =
    (Remedy::CheckSlot, "reseat the card and check its slot and riser, with the server off");
const REPLACE: Step = (Remedy::ReplaceCard, "replace the card");
const POWER_CYCLE: Step =
    (Remedy::PowerCycle, "power-cycle the server, and replace the card if the fault comes back");
const RELEASE: Step = (Remedy::Release, "return the chip with `npu-agent release`");
const RESTART_HUNG_JOB: Step = (Remedy::RestartJob, "restart the job if it is stuck, and not idle");

/// What to do about one of a chip's reasons.
pub fn advise(reason: &Reason, situation: Situation) -> Advice {
    let is_over = matches!(reason.end_condition, EndCondition::Settles(_))
        && matches!(reason.cause, Cause::Fault { .. } | Cause::NodeAlarm { .. });
    let cure = if is_over { vec![OVER] } else { cure(&reason.cause, situation.reset) };
    Advice::new(reason.impact, situation.job, cure)
}

/// What to do about a chip that has this code.
pub fn advise_on_fault(
    code: FaultCode,
    level: Level,
    impact: Impact,
    situation: Situation,
) -> Advice {
    Advice::new(impact, situation.job, cure_fault(code, level, situation.reset))
}

/// What to do about an alarm of a switch or the BMC.
pub fn advise_on_alarm(
    source: Source,
    level: Level,
    impact: Impact,
    situation: Situation,
) -> Advice {
    Advice::new(impact, situation.job, vec![cure_alarm(source, level)])
}

impl Advice {
    fn new(impact: Impact, job: Job, cure: Vec<Step>) -> Self {
        let move_job = match job {
            _ if impact < Impact::Evict => None,
            Job::None => None,
            Job::ByOperator => Some((Remedy::RestartJob, "restart the job on another chip")),
            Job::ByAgent => Some((Remedy::Wait, "let the agent evict the pod")),
        };
        let (remedies, texts): (Vec<_>, Vec<_>) = move_job.into_iter().chain(cure).unzip();
        let for_person = remedies.iter().find(|remedy| **remedy != Remedy::Wait);
        Self { remedy: for_person.copied().unwrap_or(Remedy::Wait), text: texts.join("; then ") }
    }
}

/// There is no default, so a new cause does not compile without advice.
fn cure(cause: &Cause, reset: Reset) -> Vec<Step> {
    use Remedy::{Investigate, Wait};
    let step = match cause {
        Cause::Fault { code, level, .. }
        | Cause::Escalation { code, level, rule: Rule::Duration, .. } => {
            return cure_fault(*code, *level, reset);
        }
        Cause::Escalation { rule: Rule::Adopted, .. } => {
            return vec![(Investigate, "find out why the chip was separated"), RELEASE];
        }
        Cause::Escalation { code, .. } => {
            let replace = (Remedy::ReplaceCard, "have the card tested or replaced");
            return vec![inspect(*code).unwrap_or(replace), RELEASE];
        }
        Cause::Hang(_) => RESTART_HUNG_JOB,
        Cause::NodeAlarm { source, level, .. } => cure_alarm(*source, *level),
        Cause::Resetting(_) => WAIT_FOR_RESET,
        Cause::Emptying { evicts: true, .. } => (Wait, "wait for the evictions and the reset"),
        Cause::Emptying { evicts: false, .. } => (Wait, "wait for the group's pods, or move them"),
        Cause::Paused => (Remedy::Release, "end the pause when the maintenance is done"),
        Cause::Lost | Cause::Missing | Cause::NoAnswer { .. } | Cause::Unbooted
            if reset == Reset::UnderWay =>
        {
            WAIT_FOR_RESET
        }
        Cause::Lost => reset_step(reset),
        Cause::Missing => (
            Investigate,
            "wait if the node has just booted; otherwise read `dmesg`, and check the slot",
        ),
        Cause::NoAnswer { .. } | Cause::Alarm(_) => (
            Investigate,
            "run `npu-agent doctor` and read `dmesg`; the chip may need a power cycle",
        ),
        Cause::Unbooted => POWER_CYCLE,
        Cause::Unchecked => (Wait, "wait for the chip's first answer"),
        Cause::Unidentified(_) => {
            return vec![(Investigate, "make sure that it is not the separated card"), RELEASE];
        }
        Cause::Processes { .. } => (Investigate, "find these processes on the host, and end them"),
        Cause::Cordon { .. } | Cause::AnnotationCordon => {
            (Remedy::Release, "lift the cordon when it is no longer needed")
        }
        Cause::Address { .. } => (Investigate, "correct the port's address, or /etc/hccn.conf"),
        Cause::OtherMode(_) => (Wait, "wait for the chip's user to end, or delete it"),
        Cause::Unprepared(_) | Cause::MaybeSplit(_) => {
            (Wait, "wait while the agent tries again; run `npu-agent doctor` if it lasts")
        }
        Cause::Testing(_) | Cause::Untested(_) => (Wait, "wait for the acceptance test"),
        Cause::TestFailed => {
            (Remedy::ReplaceCard, "read the test's output, and replace the card if it is at fault")
        }
        Cause::Awaiting { .. } => RELEASE,
        Cause::Unrepaired { .. } if reset == Reset::Useless => POWER_CYCLE,
        Cause::Unrepaired { .. } => (Wait, "wait, or remove what keeps the agent from the reset"),
        Cause::Degraded { sign, .. } => cure_degradation(*sign),
    };
    vec![step]
}

fn cure_fault(code: FaultCode, level: Level, reset: Reset) -> Vec<Step> {
    // A reset raises faults of its own, such as a link that is down.
    if reset == Reset::UnderWay {
        return vec![WAIT_FOR_RESET];
    }
    let step = match (inspect(code), level) {
        (Some(step), _) if level.wants_reset() && step != REPLACE => {
            return vec![step, reset_step(reset)];
        }
        (Some(step), _) => step,
        (None, Level::NotHandle) => NOTHING,
        (None, Level::SubHealth) => {
            (Remedy::Wait, "watch it, and have the card tested if it lasts")
        }
        (None, _) if level.wants_reset() => reset_step(reset),
        (None, _) => POWER_CYCLE,
    };
    vec![step]
}

/// The step for a code whose cause is known, whatever its level.
fn inspect(code: FaultCode) -> Option<Step> {
    match CommonFault::of(code) {
        Some(CommonFault::NoDriver | CommonFault::NoDeviceNode) => {
            Some((Remedy::Investigate, "check that the device's kernel driver is loaded and bound"))
        }
        Some(_) => Some(CHECK_SLOT),
        None if code == JOB_HUNG => Some(RESTART_HUNG_JOB),
        None => fault_table::row(code)?.suspect.map(|suspect| match suspect {
            Suspect::Cooling => CHECK_COOLING,
            Suspect::Link => CHECK_CABLE,
            Suspect::Card => REPLACE,
        }),
    }
}

fn reset_step(reset: Reset) -> Step {
    match reset {
        Reset::ByOperator => {
            (Remedy::Reset, "reset the chip with `npu-agent reset` if the fault stays")
        }
        Reset::ByAgent => (Remedy::Wait, "wait for the agent to reset the chip"),
        Reset::UnderWay => WAIT_FOR_RESET,
        Reset::Useless => POWER_CYCLE,
        Reset::NotEnough => (
            Remedy::Investigate,
            "deal with what separates the chip, since a reset will not return it",
        ),
    }
}

fn cure_alarm(source: Source, level: Level) -> Step {
    match source {
        _ if level == Level::NotHandle => NOTHING,
        Source::Switch => (
            Remedy::CheckCable,
            "check the port's cable, or have the switch serviced if it has none",
        ),
        Source::Host => {
            (Remedy::Investigate, "read the alarm in the BMC, and repair the part it names")
        }
    }
}

fn cure_degradation(sign: Degradation) -> Step {
    match sign {
        Degradation::Overheated => CHECK_COOLING,
        Degradation::PowerLimited => {
            (Remedy::Investigate, "check the server's power supplies, and any power cap in the BMC")
        }
        Degradation::Slowed => {
            (Remedy::CheckCooling, "check the cooling first, and then the power")
        }
        Degradation::MemoryWorn => {
            (Remedy::Wait, "watch it, and plan for a new card if the counts grow")
        }
        Degradation::MemoryWornOut => REPLACE,
        // These links are on the board, and have no cable to change.
        Degradation::FabricLink => POWER_CYCLE,
        Degradation::NetworkLink | Degradation::LinkFlapping => CHECK_CABLE,
        Degradation::Pcie => CHECK_SLOT,
        Degradation::Optics => (
            Remedy::CheckCable,
            "clean the fibre's ends, and replace the optical module if it lasts",
        ),
    }
}
