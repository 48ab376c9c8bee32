//! Fuzzes the vendor's command lines.

use npu_agent_fuzz::{run, text};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

/// A flag of the table, with a value that suits it or is a little off.
fn flag(program: Program) -> impl Strategy<Value = (String, String)> {
    select(Vec::from_iter(table::flags(program).map(|flag| (flag.name, flag.kind)))).prop_flat_map(
        |(name, kind)| {
            let samples: &'static [_] = match kind {
                Kind::Switch => &["true", "false", "F"],
                Kind::Number => &["0", "2", "0x1"],
                Kind::Text => {
                    &["192.0.2.1", "[::1]:11251", "11251", "/var/log/npu", "Prometheus", ""]
                }
            };
            let name = prop_oneof![19 => Just(name.to_owned()), 1 => text(&[name])];
            (name, prop_oneof![select(samples).prop_map(str::to_owned), text(samples)])
        },
    )
}

fn command_line() -> impl Strategy<Value = (Program, Vec<(String, String)>)> {
    let line = |program, first: (&str, &str)| {
        let first = (first.0.to_owned(), first.1.to_owned());
        let flags = prop::collection::vec(flag(program), 1..4);
        flags.prop_map(move |flags| (program, [vec![first.clone()], flags].concat()))
    };
    // The exporter needs an address, and Volcano a node's name.
    prop_oneof![
        line(Program::Exporter, ("ip", "192.0.2.1")),
        line(Program::DevicePlugin, ("volcanoType", "false")),
    ]
}

#[test]
fn a_command_line_gives_sound_settings_in_any_order_or_a_plain_message() {
    run(400, (command_line(), any::<Index>()), |((program, flags), turn)| {
        let words = Vec::from_iter(flags.iter().map(|(name, value)| format!("-{name}={value}")));
        let (settings, warnings) = match plan(program, &words) {
            Ok(Plan::Run { settings, warnings }) => (settings, warnings),
            Ok(Plan::Print(_)) => return true,
            Err(error) => {
                let message = format!("{error:#}");
                assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
                return false;
            }
        };
        assert!(!warnings.concat().contains(char::is_control), "{warnings:?}");
        assert!((1..=100).contains(&settings.share_count.0));
        if program == Program::Exporter {
            assert!(!settings.hot_reset && !settings.registers() && settings.share_count.0 == 1);
        }
        let mut once = std::collections::BTreeMap::new();
        once.extend(flags.iter().map(|(name, value)| (name.trim_start_matches('-'), value)));
        if once.keys().all(|name| !name.contains('=')) {
            let mut words =
                Vec::from_iter(once.iter().map(|(name, value)| format!("--{name}={value}")));
            words.rotate_left(turn.index(once.len()));
            let Ok(Plan::Run { settings: again, .. }) = plan(program, &words) else {
                panic!("{words:?} is refused");
            };
            assert_eq!(format!("{again:?}"), format!("{settings:?}"));
        }
        true
    });
}
