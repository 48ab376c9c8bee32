//! Mirrors the ConfigMaps that control resumable training into files, for the jobs on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use npu_agent_api::retries;
use npu_agent_engine::ProblemKind;
use npu_agent_model::Labels;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout};

use crate::context::Context;
use crate::job_directory::{JobDirectory, KINDS};
pub use crate::job_directory::{parents, remove};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobName {
    namespace: String,
    name: String,
}

struct Job {
    directories: Vec<JobDirectory>,
    /// One task for each directory.
    mirrors: JoinSet<Result<Infallible>>,
    /// When the job last had a pod on this node.
    last_seen: Instant,
}

pub(crate) async fn reconcile_job_files(context: Context) -> Result<Infallible> {
    // The files outlast a job's last pod, since its next pod may mount the directory before the
    // watch shows that pod.
    let keep_for = context.config.timing.intervals().keep_job_files;
    let mut changes = context.api.changes();
    let mut jobs = BTreeMap::<JobName, Job>::new();
    let mut present = BTreeSet::new();
    loop {
        // The jobs that were present in the last pass have been so until this moment.
        for (name, job) in &mut jobs {
            if present.contains(name) {
                job.last_seen = Instant::now();
            }
        }
        present = present_jobs(&context);
        for name in &present {
            jobs.entry(name.clone()).or_insert_with(|| Job::start(&context, name));
        }
        let expired: Vec<_> = jobs
            .extract_if(.., |name, job| {
                !present.contains(name) && job.last_seen.elapsed() >= keep_for
            })
            .collect();
        for (_, job) in expired {
            job.stop().await;
        }
        let some_will_expire = jobs.len() > present.len();
        if some_will_expire {
            timeout(keep_for, changes.next_pods()).await.unwrap_or(Ok(()))?;
        } else {
            changes.next_pods().await?;
        }
    }
}

/// The jobs that have an unfinished pod with chips on this node.
fn present_jobs(context: &Context) -> BTreeSet<JobName> {
    let snapshot = context.reader.mindcluster();
    let resources = snapshot.resources();
    let mut jobs = BTreeSet::new();
    for pod in context.api.pods().unwrap_or_default().values() {
        let Some(job) = &pod.job else { continue };
        let has_chips = pod.requests.iter().any(|request| resources.contains(&*request.resource));
        // The name goes into a path and a selector.
        let is_safe_name = !job.is_empty() && Labels::valid_value(job) == *job;
        if has_chips && !pod.finished && is_safe_name {
            jobs.insert(JobName { namespace: pod.name.namespace.clone(), name: job.clone() });
        }
    }
    jobs
}

impl Job {
    fn start(context: &Context, JobName { namespace, name }: &JobName) -> Self {
        let mut directories = Vec::new();
        let mut mirrors = JoinSet::new();
        for kind in KINDS {
            let parent = context.config.job_files_root.join(kind.parent);
            // If the parent is not mounted, no job can be reading the files.
            if !parent.is_dir() {
                continue;
            }
            let map_name = format!("{}{name}", kind.prefix);
            let directory =
                JobDirectory { parent, name: format!("{namespace}.{map_name}"), keys: kind.keys };
            directories.push(directory.clone());
            mirrors.spawn(reconcile_directory(
                context.clone(),
                namespace.clone(),
                map_name,
                directory,
            ));
        }
        Self { directories, mirrors, last_seen: Instant::now() }
    }

    async fn stop(mut self) {
        self.mirrors.shutdown().await;
        for directory in &self.directories {
            directory.remove();
        }
    }
}

/// This does not use `reconcile_loop`, since its back-off grows with every pass and is never reset.
async fn reconcile_directory(
    context: Context,
    namespace: String,
    map_name: String,
    directory: JobDirectory,
) -> Result<Infallible> {
    let problem = context.engine.problems.reporter(ProblemKind::JobFiles);
    let mut watch = context.watch_config_map("watch job ConfigMaps", &namespace, &map_name);
    let mut map = watch.next().await?;
    let mut backoff = retries();
    loop {
        let data = map.as_ref().and_then(data_to_mirror).unwrap_or_default();
        let target = directory.clone();
        let error = spawn_blocking(move || target.mirror(&data)).await?.err();
        let failed = error.is_some();
        problem.report(
            error.map(|error| format!("cannot write the job files in {}: {error}", directory.name)),
        );
        let retry_delay = backoff.jittered();
        tokio::select! {
            changed = watch.update(&mut map) => changed?,
            () = sleep(retry_delay), if failed => {}
        }
    }
}

/// Only a ConfigMap with the label `reset=true` is mirrored.
fn data_to_mirror(map: &ConfigMap) -> Option<BTreeMap<String, String>> {
    let is_labelled = map.labels().get("reset").is_some_and(|value| value == "true");
    if is_labelled { map.data.clone() } else { None }
}
