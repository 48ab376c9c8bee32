//! Runs a command line in the agent's pod on another node, for `--node`.

mod agent_pod;
mod find;

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, Stdio};
use std::time::Duration;

use agent_pod::AgentPod;
use anyhow::{Context, Result};
use find::{exec, find, probe};
use nix::sys::signal::Signal;
use npu_agent_api::Access;
use npu_agent_model::printable;

use super::name::Name;
use super::object_name::object_name;

const UNTIL_EOF: &str = "--until-eof";
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// More than a bundle can hold.
const MAX_CAPTURED_BYTES: u64 = 128 << 20;
/// Kubectl adds this line to the output of a command that fails. The exit code says the same.
const KUBECTL_EXIT_NOTE: &[u8] = b"command terminated with exit code ";

/// The exit code of a process that this signal ended.
const fn code_of(signal: Signal) -> u8 {
    128 + signal as u8
}

pub fn run(name: Name, access: &Access, node: &str, words: &[OsString]) -> Result<ExitCode> {
    let node = object_name("node", node)?;
    let watch = words.iter().any(|word| word == "--watch");
    let mut code = run_in(&find(access, node)?, name, access, words, watch)?;
    let container_ended = [code_of(Signal::SIGKILL), code_of(Signal::SIGTERM)].contains(&code);
    // A watch outlasts a restart of the agent, as it does on a host.
    let mut last_error = String::new();
    while watch && container_ended && ![0, code_of(Signal::SIGINT)].contains(&code) {
        std::thread::sleep(RETRY_PAUSE);
        match find(access, node) {
            Ok(agent) => code = run_in(&agent, name, access, words, watch)?,
            Err(error) if error.to_string() != last_error => {
                last_error = error.to_string();
                writeln!(io::stderr(), "{}: {}", name.typed(), printable(&last_error))?;
            }
            Err(_) => {}
        }
    }
    Ok(ExitCode::from(code))
}

/// Returns the command's exit code and its standard output, byte for byte.
pub fn capture(
    name: Name,
    access: &Access,
    node: &str,
    words: &[OsString],
) -> Result<(u8, Vec<u8>)> {
    let agent = find(access, object_name("node", node)?)?;
    let mut kubectl = exec(access, &agent, &[]);
    let mut kubectl = kubectl.args(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let stdout = kubectl.stdout.take().context("kubectl has no output")?;
    let reader = std::thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        stdout.take(MAX_CAPTURED_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    })?;
    let code = finish(kubectl, name)?;
    Ok((code, reader.join().ok().context("cannot read kubectl's output")??))
}

/// Returns the command's exit code.
fn run_in(
    agent: &AgentPod,
    name: Name,
    access: &Access,
    words: &[OsString],
    watch: bool,
) -> Result<u8> {
    // Only a watch draws on the terminal. Another command would swallow what is typed ahead.
    let terminal = watch && io::stdin().is_terminal() && io::stdout().is_terminal();
    // The first release does not know this flag.
    let until_eof =
        watch && probe(access, agent, &["status", UNTIL_EOF, "--help"])?.status.success();
    let flags: &[&str] = match (terminal, until_eof) {
        (true, _) => &["--stdin", "--tty"],
        (false, true) => &["--stdin"],
        (false, false) => &[],
    };
    let mut kubectl = exec(access, agent, flags);
    kubectl.args(words).args(until_eof.then_some(UNTIL_EOF)).stderr(Stdio::piped());
    if until_eof && !terminal {
        // Nothing is written to this pipe. It closes when this process ends.
        kubectl.stdin(Stdio::piped());
    }
    finish(kubectl.spawn()?, name)
}

/// Passes on kubectl's standard error until it ends, and returns its exit code.
fn finish(mut kubectl: Child, name: Name) -> Result<u8> {
    if let Some(errors) = kubectl.stderr.take() {
        for line in BufReader::new(errors).split(b'\n') {
            pass_on(&line?, name);
        }
    }
    let status = kubectl.wait()?;
    Ok(match (status.code(), status.signal().and_then(|number| Signal::try_from(number).ok())) {
        (Some(code), _) => code as u8,
        // The reader of our output, such as `head`, has seen enough.
        (None, Some(Signal::SIGPIPE)) => 0,
        (None, signal) => signal.map_or(1, code_of),
    })
}

/// Writes a line of the command's standard error, under the name that the user typed.
fn pass_on(line: &[u8], name: Name) {
    let line = match line.strip_prefix(b"npu-agent: ") {
        Some(message) => [name.typed().as_bytes(), b": ", message, b"\n"].concat(),
        None if line.starts_with(KUBECTL_EXIT_NOTE) => return,
        None => [line, b"\n"].concat(),
    };
    let _ = io::stderr().write_all(&line);
}
