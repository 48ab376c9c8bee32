//! Sends each Eviction that the core asks for, and tells the core the answer.
//!
//! The core decides when to try again. Nothing here retries, and nothing deletes a pod.

use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1 as k8s;
use kube::api::PostParams;
use kube::core::Request;
use kube::{Error, Resource};
use npu_agent_api::describe;
use npu_agent_model::{EvictionAnswer, EvictionAttempt, Input};
use serde_json::{Value, json};

use crate::context::Context;
use crate::eviction_answer::classify;
use crate::eviction_check::objection;

const PURPOSE: &str = "evict pods";
/// The chart's admission policy requires it, and checks only the Evictions that have it.
const LABEL: &str = "npu-agent.io/eviction";

pub async fn send_evictions(context: Context) -> Result<Infallible> {
    let Context { api, engine, reader, .. } = &context;
    let mut snapshots = reader.snapshot.clone();
    let mut last_sent = None;
    loop {
        let evictions = &snapshots.borrow_and_update().clone().evictions;
        if !evictions.pending.iter().any(|view| view.state.is_intended()) {
            api.not_needed(PURPOSE);
        }
        let is_new = |attempt: &EvictionAttempt| Some(attempt.number) != last_sent;
        let Some(attempt) = evictions.attempt.clone().filter(is_new) else {
            snapshots.changed().await?;
            continue;
        };
        let objection =
            if attempt.dry_run { None } else { objection(&context, &attempt.eviction).await };
        // An input that still waits for the core, such as the end of the fault, can call it off.
        engine.ping().await?;
        let newest = reader.current().evictions.attempt.clone();
        let Some(attempt) = newest.filter(|newest| newest.number == attempt.number) else {
            continue;
        };
        last_sent = Some(attempt.number);
        let answer = match objection {
            Some(why) => EvictionAnswer::Refused(why),
            None => send(&context, &attempt).await,
        };
        engine.send([Input::EvictionAnswered(Box::new(attempt), answer)]).await;
    }
}

async fn send(context: &Context, attempt: &EvictionAttempt) -> EvictionAnswer {
    let mut answer = EvictionAnswer::Unknown("the API server did not answer in time".to_owned());
    let request = async {
        let result = post(context, attempt).await;
        answer = match &result {
            Ok(()) => EvictionAnswer::Accepted,
            Err(Error::Api(status)) => classify(status),
            Err(error) => EvictionAnswer::Unknown(describe(error)),
        };
        // A budget that holds, or a pod that has gone, is no problem of the agent's.
        match answer {
            EvictionAnswer::Refused(_) | EvictionAnswer::Unknown(_) => result,
            _ => Ok(()),
        }
    };
    // The core waits only a limited time for the answer, and has a back-off of its own.
    let _ = context.api.write_ignoring_retry_after(PURPOSE, request).await;
    answer
}

/// Kube's own `evict` cannot label the Eviction.
async fn post(context: &Context, attempt: &EvictionAttempt) -> kube::Result<()> {
    let pod = &attempt.eviction.pod;
    // A UID in the metadata would not keep a later pod of the same name from being evicted.
    let mut options = json!({"preconditions": {"uid": attempt.eviction.uid}});
    if attempt.dry_run {
        options["dryRun"] = json!(["All"]);
    }
    // Without an `apiVersion` the server uses its own, which is `policy/v1beta1` before 1.22.
    let eviction = json!({
        "metadata": {"namespace": pod.namespace, "name": pod.name, "labels": {LABEL: "true"}},
        "deleteOptions": options,
    });
    let pods = Request::new(k8s::Pod::url_path(&(), Some(&pod.namespace)));
    let parameters = PostParams { dry_run: attempt.dry_run, ..PostParams::default() };
    let request =
        pods.create_subresource("eviction", &pod.name, &parameters, eviction.to_string().into());
    context.client.request::<Value>(request.map_err(Error::BuildRequest)?).await?;
    Ok(())
}
