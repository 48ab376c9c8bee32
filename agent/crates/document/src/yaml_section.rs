//! Separates one top-level key of a YAML file from the rest, so that a syntax error in one part
//! does not cost the other. It goes by indentation alone, since the file may not parse.

/// Both texts have empty lines in place of the other's, so their lines keep their numbers.
pub struct YamlSection {
    pub section: String,
    pub rest: String,
}

impl YamlSection {
    pub fn split(text: &str, key: &str) -> Self {
        let (mut section, mut rest) = (String::new(), String::new());
        let mut is_inside = false;
        for line in text.lines() {
            // Any other line, such as a list item or a stray bracket, belongs to the key above it.
            if let Some((name, _)) = line.split_once(':')
                && !line.starts_with([' ', '\t', '#', '-', '}', ']'])
            {
                is_inside = name.trim_matches([' ', '"', '\'']) == key;
            }
            let part = if is_inside { &mut section } else { &mut rest };
            part.push_str(line);
            section.push('\n');
            rest.push('\n');
        }
        Self { section, rest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_has_lost_its_indentation_stays_in_its_section() {
        for stray in ["- hang", "}}", "hang", "- a: b"] {
            let text = format!("policy:\n  withhold:\n{stray}\nvolcano: true\n");
            assert_eq!(YamlSection::split(&text, "policy").rest, "\n\n\nvolcano: true\n");
        }
    }
}
