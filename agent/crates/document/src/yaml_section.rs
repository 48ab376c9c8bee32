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
            if !line.is_empty() && !line.starts_with([' ', '\t', '#']) {
                let name =
                    line.split_once(':').map(|(name, _)| name.trim_matches([' ', '"', '\'']));
                is_inside = name == Some(key);
            }
            let part = if is_inside { &mut section } else { &mut rest };
            part.push_str(line);
            section.push('\n');
            rest.push('\n');
        }
        Self { section, rest }
    }
}
