//! What the command line prints for the outcome of an operator's command.

use npu_agent_model::{
    CommandError, CommandOutcome, MAX_NOTE_CHARACTERS, ReleaseEffect, Timing, excerpt,
    format_duration,
};
use npu_hal::DeviceId;

pub fn describe_outcome(outcome: &CommandOutcome, timing: &Timing) -> String {
    match outcome {
        CommandOutcome::Cordoned { chip, running } => {
            let running = match running.as_slice() {
                [] => String::new(),
                [pod] => format!(" Pod {pod} runs on."),
                several => format!(" Its {} pods run on.", several.len()),
            };
            format!("{chip} is cordoned, and takes no new work.{running}")
        }
        CommandOutcome::Released { chip, effect, still_withheld } => {
            let done = match effect {
                ReleaseEffect::Uncordoned => "is uncordoned",
                ReleaseEffect::WasNotCordoned => "was not cordoned",
                ReleaseEffect::Released => "is released, and its counts are cleared",
                ReleaseEffect::ReleasedToTest => {
                    "is released, and its counts are cleared. It must pass the acceptance test, \
                     unless you release it again"
                }
                ReleaseEffect::TestWaived => {
                    "is released without passing the acceptance test, and its counts are cleared"
                }
                ReleaseEffect::WasNotSeparated => "was not separated; its counts are cleared",
            };
            match still_withheld {
                Some(cause) => {
                    format!("{chip} {done}. It is still withheld ({}: {cause}).", cause.kind())
                }
                None => format!("{chip} {done}."),
            }
        }
        CommandOutcome::TestScheduled { chip } => format!(
            "{chip} is withheld, and will be tested. `npu-agent status --watch` shows the outcome."
        ),
        CommandOutcome::Forgotten { chip } => {
            format!("{chip} is forgotten. If it comes back, it starts with a clean record.")
        }
        CommandOutcome::ResetScheduled { chip, group_size } => format!(
            "The reset group of {chip} ({group_size} in all) is withheld, and will be reset once it \
             has stayed idle for {}. `npu-agent status --watch` follows it.",
            format_duration(timing.reset_idle)
        ),
    }
}

pub fn describe_error(error: &CommandError) -> String {
    match error {
        CommandError::NoChips => "no chips are known yet".to_owned(),
        CommandError::UnknownChip { name, known } => {
            format!("there is no chip {:?}; this node has {}", excerpt(name), list(known))
        }
        CommandError::AmbiguousChip { name, known } => {
            format!("{name} could be several chips; name one of {}", list(known))
        }
        CommandError::CannotTest { chip, why } => format!("{chip} cannot be tested: {why}"),
        CommandError::NoteTooLong => format!("a note has at most {MAX_NOTE_CHARACTERS} characters"),
        CommandError::CannotReset { chip, blockers } => {
            format!("{chip} cannot be reset: {blockers}")
        }
    }
}

fn list(chips: &[DeviceId]) -> String {
    chips.iter().map(|chip| chip.0.as_str()).collect::<Vec<_>>().join(", ")
}
