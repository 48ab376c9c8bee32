//! `npu-agent bundle`, here and with `--node`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use npu_agent_api::Access;
use npu_agent_engine::text_file;
use npu_agent_model::Value;
use tokio::task::spawn_blocking;

use super::name::Name;
use super::remote;
use super::runtime::block_on;
use crate::agent;
use crate::bundle::{Places, collect, is_complete};
use crate::config::{Overrides, Settings, SettingsFile};

#[derive(clap::Args)]
pub struct Options {
    /// Write the tar.gz to this new file, on this machine also with --node [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Leave out what has not been collected after this long.
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = Duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    file: SettingsFile,
    #[command(flatten)]
    flags: Box<Overrides>,
}

pub fn run(Options { output, timeout, file, flags }: Options) -> Result<()> {
    let destination = Destination::check(output)?;
    let (settings, mistake) = match file.resolve(Overrides::clone(&flags)) {
        Ok(settings) => (settings, None),
        Err(mistake) => {
            let contents = text_file::read_or_give_up(file.path());
            (Settings::paths_only(*flags, &contents)?, Some(mistake))
        }
    };
    let settings = settings.detect_drop_in();
    let places = Places { settings_file: Some(file.path().to_owned()), ..Places::of(&settings) };
    let make = async {
        let bundle = collect(settings, mistake, places, timeout).await?;
        spawn_blocking(move || destination.write(&bundle.bytes)).await??;
        if !bundle.incomplete.is_empty() {
            let parts = bundle.incomplete.join(", ");
            let _ =
                writeln!(io::stderr(), "npu-agent: manifest.json says what is missing of {parts}");
        }
        Ok(())
    };
    block_on(async {
        // The tools are in process groups of their own. Dropping `make` kills them.
        let stop = agent::termination()?;
        tokio::select! {
            made = make => made,
            _ = stop => bail!("interrupted"),
        }
    })
}

/// The agent's pod writes the archive to its standard output, and `--output` applies here.
pub fn fetch(name: Name, access: &Access, node: &str, words: &[OsString]) -> Result<ExitCode> {
    let (output, words) = take_output(words);
    let destination = Destination::check(output)?;
    let (code, archive) = remote::capture(name, access, node, &words)?;
    if code == 0 {
        // `kubectl exec` can lose the end of the output and still succeed.
        ensure!(
            is_complete(&archive),
            "the archive was cut short or damaged on its way; try again"
        );
        destination.write(&archive)?;
    }
    Ok(ExitCode::from(code))
}

/// The value of `--output`, and the other words. clap has already accepted them all.
fn take_output(words: &[OsString]) -> (Option<PathBuf>, Vec<OsString>) {
    let (mut output, mut others) = (None, Vec::new());
    let mut words = words.iter();
    while let Some(word) = words.next() {
        if word == "--output" {
            output = words.next().map(PathBuf::from);
        } else if let Some(path) = word.as_bytes().strip_prefix(b"--output=") {
            output = Some(OsStr::from_bytes(path).into());
        } else {
            others.push(word.clone());
        }
    }
    (output, others)
}

enum Destination {
    StandardOutput,
    NewFile(PathBuf),
}

impl Destination {
    /// Finds the likely mistakes before the work, which can take minutes.
    fn check(output: Option<PathBuf>) -> Result<Self> {
        let Some(path) = output.filter(|path| path != Path::new("-")) else {
            ensure!(
                !io::stdout().is_terminal(),
                "a bundle is not written to a terminal: add --output FILE, or redirect it"
            );
            return Ok(Self::StandardOutput);
        };
        ensure!(path.symlink_metadata().is_err(), "{} exists already", path.display());
        let directory = std::path::absolute(&path)?.with_file_name("");
        tempfile::tempfile_in(directory)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self::NewFile(path))
    }

    fn write(self, archive: &[u8]) -> Result<()> {
        match self {
            Self::StandardOutput => {
                let mut stdout = io::stdout();
                let written = stdout.write_all(archive).and_then(|()| stdout.flush());
                written.context("cannot write the bundle")
            }
            Self::NewFile(path) => write_private_file(&path, archive)
                .with_context(|| format!("cannot write {}", path.display())),
        }
    }
}

fn write_private_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(bytes).inspect_err(|_| {
        let _ = fs::remove_file(path);
    })
}
