//! Generates `docs/reference/status-json.md` from the structs that `status --json` prints.
//!
//! A schema library would lengthen every cold build, so this reads the source as rustfmt lays it
//! out. It fails on a type or an attribute that it does not know, and on a missing doc comment.

use crate::{assert_current, files_in, in_repository, one_line, table};

const DIRECTORIES: [&str; 2] = ["agent/crates/telemetry/src/status", "agent/crates/model/src"];
const ROOT: &str = "Status";

struct Object {
    meaning: String,
    keys: Vec<Key>,
}

struct Key {
    name: String,
    rust_type: String,
    /// It is left out while it is `None` or empty.
    omitted: bool,
    meaning: String,
}

impl Object {
    /// The first struct of this name, so one in `status` wins over one in the model.
    fn find(name: &str, sources: &[String]) -> Self {
        let opening = format!("\npub struct {name} {{\n");
        let found = sources.iter().find_map(|source| source.split_once(&opening));
        let (before, rest) = found.unwrap_or_else(|| panic!("the JSON of {name} is not known"));
        let (_, heading) = before.rsplit_once("\n\n").unwrap();
        assert!(!heading.contains("#[serde"), "{name} has an attribute that is not understood");
        let comment = Vec::from_iter(heading.lines().map_while(|line| line.strip_prefix("///")));
        // Later paragraphs are for developers.
        let first_paragraph = comment.split(|line| line.is_empty()).next().unwrap();
        assert!(!first_paragraph.is_empty(), "{name} needs a doc comment");
        let (body, _) = rest.split_once("\n}").unwrap();
        let meaning = Vec::from_iter(first_paragraph.iter().map(|line| line.trim())).join("\n");
        Self { meaning, keys: read_keys(body) }
    }
}

fn read_keys(body: &str) -> Vec<Key> {
    let mut keys = Vec::new();
    let mut comment = Vec::new();
    let mut omitted = false;
    for line in body.lines().map(str::trim) {
        if let Some(text) = line.strip_prefix("///") {
            comment.push(text);
        } else if let Some(options) = line.strip_prefix("#[serde(") {
            for option in options.trim_end_matches(")]").split(", ") {
                let skips = option.starts_with("skip_serializing_if");
                assert!(skips || option == "default", "{line} is not understood");
                omitted |= skips;
            }
        } else {
            let field = line.strip_prefix("pub ").and_then(|field| field.split_once(": "));
            let (name, rust_type) = field.unwrap_or_else(|| panic!("{line} is not understood"));
            assert!(!comment.is_empty(), "`{line}` needs a doc comment");
            keys.push(Key {
                name: name.to_owned(),
                rust_type: rust_type.trim_end_matches(',').to_owned(),
                omitted: std::mem::take(&mut omitted),
                meaning: one_line(&std::mem::take(&mut comment)),
            });
        }
    }
    keys
}

fn inside<'a>(rust_type: &'a str, wrapper: &str) -> Option<&'a str> {
    rust_type.strip_prefix(wrapper)?.strip_prefix('<')?.strip_suffix('>')
}

/// Adds each struct that the type names to `objects`.
fn json_type(rust_type: &str, objects: &mut Vec<String>) -> String {
    if let Some(value) = inside(rust_type, "Option") {
        return format!("{}, or null", json_type(value, objects));
    }
    if let Some(item) = inside(rust_type, "Vec") {
        return format!("list of {}", json_type(item, objects));
    }
    match rust_type {
        "String" | "SocketAddr" | "Impact" => "string".to_owned(),
        "bool" => "boolean".to_owned(),
        "u32" | "u64" | "usize" => "integer".to_owned(),
        "f64" => "number".to_owned(),
        name => {
            if !objects.iter().any(|known| known == name) {
                objects.push(name.to_owned());
            }
            format!("[{name}](#{})", name.to_lowercase())
        }
    }
}

fn row(key: Key, objects: &mut Vec<String>) -> [String; 3] {
    let described = if key.omitted {
        let value = inside(&key.rust_type, "Option").unwrap_or(&key.rust_type);
        format!("{}, or absent", json_type(value, objects))
    } else {
        json_type(&key.rust_type, objects)
    };
    [format!("`{}`", key.name), described, key.meaning]
}

#[test]
fn the_reference_of_the_status_is_current() {
    if in_repository("docs").is_none() {
        return;
    }
    let sources = Vec::from_iter(DIRECTORIES.into_iter().flat_map(files_in).map(|(_, text)| text));
    let mut objects = vec![ROOT.to_owned()];
    let mut sections = Vec::new();
    while let Some(name) = objects.get(sections.len()).cloned() {
        let Object { meaning, keys } = Object::find(&name, &sources);
        let rows = keys.into_iter().map(|key| row(key, &mut objects));
        let keys = table(["Key", "Type", "Meaning"], rows);
        sections.push(format!("## {name}\n\n{meaning}\n\n{keys}"));
    }
    assert_current("status-json.md", "objects", &sections.join("\n"));
}
