//! Imports run one way: a crate's top-level module uses only those of a lower layer.
//!
//! Each list has its lowest layer first. Modules joined by `+` are parts of one thing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const AGENT: &[&str] = &[
    "excerpt fuzzer+json_fuzzer",
    "backoff core socket_name text_file",
    "clock config pod readings tally",
    "logging mindcluster",
    "views",
    "api cdi engine status",
    "dra http policy probe",
    "admin kubelet store",
    "cluster",
    "agent cleanup doctor drop_in",
    "demo",
    "cli",
];
const HAL: &[&str] = &[
    "error fabric fuzzer host",
    "health",
    "common_fault device+partition+reading",
    "backend",
    "ascend bmc pci",
];
const MOCK: &[&str] = &[
    "bmc+condition+fabric+host+machine+spec+state+vnpu pci",
    "readings record",
    "driver",
    "backend",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter((path.extension() == Some("rs".as_ref())).then(|| path.into())),
    }
}

fn word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The first name of each path in the tree that `text` starts with, such as `{a::{b, c}, d}`.
fn heads(text: &str) -> Vec<&str> {
    let (mut found, mut depth) = (vec![word(text)], 0);
    for (at, sign) in text.char_indices() {
        depth += i32::from(sign == '{') - i32::from(sign == '}');
        match (depth, sign) {
            (0, _) => break,
            (1, '{' | ',') => found.push(word(&text[at + 1..])),
            _ => {}
        }
    }
    found.retain(|name| !name.is_empty());
    found
}

/// The names that a file takes from the root of its crate, which is `depth` modules above it.
fn taken_from_root(source: &str, depth: usize) -> BTreeSet<String> {
    let code: String = source.lines().filter(|it| !it.trim_start().starts_with("//")).collect();
    let (main, tests) = code.split_once("mod tests {").unwrap_or((&code, ""));
    let mut names = BTreeSet::new();
    for (code, depth) in [(main, depth), (tests, depth + 1)] {
        for root in ["crate::".to_owned(), "super::".repeat(depth)] {
            names.extend(code.split(&root).skip(1).flat_map(heads).map(str::to_owned));
        }
    }
    names
}

/// The module behind each name that `lib.rs` exports.
fn exports(library: &str) -> BTreeMap<&str, &str> {
    let paths = library.split("pub use ").skip(1).map(|it| it.split(';').next().unwrap());
    let each = paths.flat_map(|path| {
        heads(path.rsplit("::").next().unwrap()).into_iter().map(move |name| (name, word(path)))
    });
    each.collect()
}

fn breaches(package: &str, layers: &[&str]) -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(package).join("src");
    let library = fs::read_to_string(root.join("lib.rs")).unwrap_or_default();
    let exports = exports(&library);
    let place = |module: &str| {
        layers.iter().enumerate().find_map(|(height, layer)| {
            Some((height, layer.split(' ').find(|it| it.split('+').any(|it| it == module))?))
        })
    };
    let (mut found, mut imports) = (Vec::new(), 0);
    for file in sources(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let modules: Vec<_> = path.to_str().unwrap().split('/').filter(|it| *it != "mod").collect();
        if matches!(modules[..], ["lib" | "main"]) {
            continue;
        }
        let Some((height, unit)) = place(modules[0]) else {
            found.push(format!("{} is in no layer", file.display()));
            continue;
        };
        for name in taken_from_root(&fs::read_to_string(&file).unwrap(), modules.len()) {
            let module = exports.get(&*name).copied().unwrap_or(&name);
            imports += 1;
            if !place(module).is_some_and(|other| other.0 < height || other.1 == unit) {
                found.push(format!("{} uses {module}, which is not below it", file.display()));
            }
        }
    }
    assert!(imports > 0, "no import was found in {}", root.display());
    found
}

#[test]
fn each_module_uses_only_those_below_it() {
    let found = [breaches("agent", AGENT), breaches("hal", HAL), breaches("hal-mock", MOCK)];
    assert!(found.iter().all(Vec::is_empty), "{}", found.concat().join("\n"));
}

#[test]
fn imports_are_seen_however_they_are_written() {
    let source = "use crate::{a::{x, y}, b,\n c};\n// crate::no\nfn f() { crate::d::g(super::own) }
        use super::super::e; mod tests { use super::super::{inner}; super::super::super::f() }";
    assert_eq!(Vec::from_iter(taken_from_root(source, 2)), ["a", "b", "c", "d", "e", "f"]);
    let upside_down = Vec::from_iter(HAL.iter().copied().rev());
    let found = breaches("hal", &upside_down).join("\n");
    assert!(found.contains("backend.rs uses device"), "{found}");
}
