//! Keeps control characters out of the JSON that the agent prints or logs.

use npu_agent_model::printable_lines;

/// Makes every string in serde_json's output printable. An escaped control character would reach
/// the terminal through `jq -r`, so those are replaced too.
pub fn printable_json(json: &str) -> String {
    let mut unescaped = String::with_capacity(json.len());
    let mut characters = json.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            unescaped.push(character);
            continue;
        }
        match characters.next() {
            Some(kept @ ('"' | '\\')) => unescaped.extend(['\\', kept]),
            // Every other escape that serde_json writes stands for a control character.
            escape => {
                if escape == Some('u') {
                    let _last_of_four_digits = characters.nth(3);
                }
                unescaped.push(' ');
            }
        }
    }
    printable_lines(&unescaped)
}

#[cfg(test)]
mod tests {
    use npu_agent_model::printable;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn json_stays_valid_and_its_strings_become_printable(
            text in r#"[un01\\"\x00-\x1f\x7f\u{9b}\u{202e}é]{0,12}"#
        ) {
            let json = printable_json(&serde_json::to_string_pretty(&[&text]).unwrap());
            prop_assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), [printable(&text)]);
        }
    }
}
