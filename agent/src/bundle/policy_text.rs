//! The policy in force, as a bundle shows it. It is for a person, and nothing parses it.

use npu_agent_model::Policy;

pub fn render(policy: &Policy) -> String {
    // The tables by code are taken out, to be written with a line for each code.
    let mut rest = policy.clone();
    let levels = std::mem::take(&mut rest.levels);
    let frequency = std::mem::take(&mut rest.frequency);
    let duration = std::mem::take(&mut rest.duration);
    let mut text = format!("{rest:#?}\n\n");
    text.extend(frequency.iter().map(|(code, rule)| format!("{code}: {rule:?}\n")));
    text.extend(duration.iter().map(|(code, rule)| format!("{code}: {rule:?}\n")));
    text.extend(levels.iter().map(|(code, level)| format!("{code}: {level}\n")));
    text
}
