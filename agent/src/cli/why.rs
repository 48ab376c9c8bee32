//! `kubectl npu why`.

use anyhow::Result;
use npu_agent_api::Access;
use npu_agent_model::PodName;

use super::object_name::object_name;
use super::output::{print, print_json};
use crate::why;

#[derive(clap::Args)]
pub struct Options {
    /// The pod's name.
    pod: String,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

pub async fn run(Options { pod, json }: Options, access: &Access) -> Result<()> {
    let name = object_name("pod", &pod)?.to_owned();
    let namespace = object_name("namespace", &access.namespace().await)?.to_owned();
    let facts = why::gather(access.client().await?, PodName { namespace, name }).await?;
    let report = why::diagnose(&facts);
    if json { print_json(&report) } else { print(&report.text()) }
}
