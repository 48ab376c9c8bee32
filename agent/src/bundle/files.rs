//! Copies of the agent's own files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use npu_agent_engine::text_file;
use npu_agent_mindcluster::policy_documents::DOCUMENTS;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::archive::{Item, Part};
use super::settings_text;
use crate::config::Settings;

pub const STATE_FILE: &str = "state.json";
const MAX_STATE_BYTES: u64 = 8 << 20;
/// For all of the history's files together. The agent itself keeps them within this.
const MAX_HISTORY_BYTES: u64 = 16 << 20;
const MAX_HISTORY_FILES: usize = 1024;

/// Where the agent's files are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Places {
    pub settings_file: Option<PathBuf>,
    pub policy_dir: PathBuf,
    pub state_dir: PathBuf,
}

impl Places {
    pub fn of(settings: &Settings) -> Self {
        Self {
            settings_file: settings.origin.as_ref().map(|origin| origin.file.path().to_owned()),
            policy_dir: settings.policy_dir.clone(),
            state_dir: settings.state_dir.clone(),
        }
    }
}

/// The whole lines within the last `limit` bytes of a regular file, and whether it has more.
pub fn read_end(path: &Path, limit: u64) -> io::Result<(String, bool)> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let is_cut = file.seek(SeekFrom::Start(metadata.len().saturating_sub(limit)))? > 0;
    file.take(limit).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    // The rest of a cut line could be a secret without the name that it is recognised by.
    let whole_lines = if is_cut { text.split_once('\n').unwrap_or_default().1 } else { &text };
    Ok((whole_lines.to_owned(), is_cut))
}

pub fn settings_file(path: Option<PathBuf>, listing: &[(String, String)]) -> Result<Part> {
    let Some(path) = path else { return Ok(Part::default()) };
    let text = text_file::read(&path).map_err(|why| anyhow!("{}: {why}", path.display()))?;
    let item = text.map(|text| {
        let text = settings_text::known_lines(&text, listing);
        Item::text("settings/config.yaml", &text).with_source(&path)
    });
    Ok(Part::of(Vec::from_iter(item)))
}

/// Only the files that the agent reads. Whatever else is in the directory stays out.
pub fn policy_files(directory: &Path) -> Part {
    let mut part = Part::default();
    for document in &DOCUMENTS {
        let path = directory.join(document.name);
        match text_file::read(&path) {
            Ok(None) => {}
            Ok(Some(text)) => {
                let item = Item::text(format!("policy/{}", document.name), &text);
                part.items.push(item.with_source(&path));
            }
            Err(why) => part.gaps.push(format!("{}: {why}", path.display())),
        }
    }
    part
}

pub fn state(directory: &Path) -> Result<Part> {
    let path = directory.join(STATE_FILE);
    let read =
        || -> Result<Value> { Ok(serde_json::from_str(&read_end(&path, MAX_STATE_BYTES)?.0)?) };
    let mut state = read().with_context(|| path.display().to_string())?;
    // The stored policy holds the settings file with its comments, and `output` is a test's.
    remove_keys(&mut state, &["policy", "output"]);
    Ok(Part::of([Item::json(STATE_FILE, &state)?.with_source(&path)]))
}

fn remove_keys(value: &mut Value, keys: &[&str]) {
    match value {
        Value::Object(map) => {
            map.retain(|key, _| !keys.contains(&key.as_str()));
            map.values_mut().for_each(|value| remove_keys(value, keys));
        }
        Value::Array(values) => values.iter_mut().for_each(|value| remove_keys(value, keys)),
        _ => {}
    }
}

/// The files are numbered, since their own names come from the driver. Links are not followed.
pub fn history_files(directory: &Path) -> Result<Part> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Part::default()),
        entries => entries.with_context(|| directory.display().to_string())?,
    };
    let files =
        entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let mut paths: Vec<_> = files.take(MAX_HISTORY_FILES + 1).map(|entry| entry.path()).collect();
    paths.sort();
    let (mut part, mut room) = (Part::default(), MAX_HISTORY_BYTES);
    for (number, path) in paths.iter().enumerate() {
        if room == 0 || number == MAX_HISTORY_FILES {
            part.gaps.push(format!("{} has over 16 MiB or 1024 files", directory.display()));
            break;
        }
        match read_end(path, room) {
            Ok((text, is_cut)) => {
                room = if is_cut { 0 } else { room.saturating_sub(text.len() as u64) };
                let item = Item::text(format!("history/files/{number}.jsonl"), &text);
                part.items.push(item.with_source(path).cut_if(is_cut));
            }
            Err(error) => part.gaps.push(format!("{}: {error}", path.display())),
        }
    }
    Ok(part)
}
