//! Finds the name that a user meant.

/// In a name this short, two edits make another word.
const SHORT_NAME: usize = 5;
/// The vendor's most similar keys, `SeparateNPUCodes` and `PreSeparateNPUCodes`, differ by three.
const MAX_EDITS: usize = 2;

/// In lower case, and without what separates words.
fn letters(text: &str) -> String {
    text.chars().filter(|letter| !"-_ ".contains(*letter)).flat_map(char::to_lowercase).collect()
}

/// The name that `text` is so close to that it must be a slip of the keyboard.
pub fn misspelt<'a>(text: &str, names: &[&'a str]) -> Option<&'a str> {
    let typed = letters(text);
    let length = typed.chars().count();
    let close = names.iter().filter_map(|name| {
        let known = letters(name);
        let allowed = if known.len() <= SHORT_NAME { 1 } else { MAX_EDITS };
        // Comparing lengths first keeps a very long text cheap.
        if known.len().abs_diff(length) > allowed {
            return None;
        }
        let edits = strsim::osa_distance(&typed, &known);
        (edits <= allowed).then_some((edits, *name))
    });
    close.min_by_key(|(edits, _)| *edits).map(|(_, name)| name)
}

/// The end of a message about an unknown name, or nothing if no name is like `text`. Besides a
/// misspelt name it finds one that was cut short, such as `Separate` for `SeparateNPU`.
pub fn did_you_mean(text: &str, names: &[&str]) -> String {
    let typed = letters(text);
    let completed = || {
        let mut longer = names.iter().filter(|name| letters(name).starts_with(&typed));
        longer.next().copied().filter(|_| typed.len() > MAX_EDITS && longer.next().is_none())
    };
    match misspelt(text, names).or_else(completed) {
        Some(name) => format!("; did you mean {name}?"),
        None => String::new(),
    }
}
