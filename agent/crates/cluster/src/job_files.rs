//! Mirrors the ConfigMaps that control resumable training into files, for the jobs on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use npu_agent_api::{Outcome, Reconciler, reconcile_loop, watch};
use npu_agent_engine::{BlockingWorker, ProblemKind, ScopedReporter};
use npu_agent_model::Labels;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::client_pool::ClientPool;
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
    mirrors: JoinSet<Result<()>>,
    /// When the job last had a pod on this node.
    last_seen: Instant,
}

pub(crate) async fn reconcile_job_files(context: Context) -> Result<Infallible> {
    // The files outlast a job's last pod, since its next pod may mount the directory before the
    // watch shows that pod.
    let keep_for = context.config.timing.intervals().keep_job_files;
    let mut changes = context.api.changes();
    // One queue for all jobs, so that a late write cannot bring back a removed directory.
    let worker = BlockingWorker::default();
    let clients = ClientPool::default();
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
            jobs.entry(name.clone())
                .or_insert_with(|| Job::start(&context, &worker, &clients, name));
        }
        let expired: Vec<_> = jobs
            .extract_if(.., |name, job| {
                !present.contains(name) && job.last_seen.elapsed() >= keep_for
            })
            .collect();
        for (_, job) in expired {
            job.stop(&worker).await;
        }
        let some_will_expire = jobs.len() > present.len();
        if some_will_expire {
            timeout(keep_for, changes.next_pods()).await.unwrap_or(Ok(()))?;
        } else {
            changes.next_pods().await?;
        }
    }
}

/// The jobs that have an unfinished pod on this node. A pod without chips, such as a job's master,
/// reads the files too.
fn present_jobs(context: &Context) -> BTreeSet<JobName> {
    let mut jobs = BTreeSet::new();
    for pod in context.api.pods().unwrap_or_default().values() {
        let Some(job) = &pod.job else { continue };
        // The name goes into a path and a selector.
        let is_safe_name = !job.is_empty() && Labels::valid_value(job) == *job;
        if !pod.finished && is_safe_name {
            jobs.insert(JobName { namespace: pod.name.namespace.clone(), name: job.clone() });
        }
    }
    jobs
}

impl Job {
    fn start(
        context: &Context,
        worker: &BlockingWorker,
        clients: &ClientPool,
        job: &JobName,
    ) -> Self {
        let mut directories = Vec::new();
        let mut mirrors = JoinSet::new();
        for kind in KINDS {
            let map_name = format!("{}{}", kind.prefix, job.name);
            let directory = JobDirectory {
                parent: context.config.job_files_root.join(kind.parent),
                name: format!("{}.{map_name}", job.namespace),
                keys: kind.keys,
            };
            directories.push(directory.clone());
            let problem = context.engine.problems.scoped(ProblemKind::JobFiles);
            let files = JobFiles { directory, worker: worker.clone(), problem };
            mirrors.spawn(mirror(
                context.clone(),
                clients.clone(),
                job.namespace.clone(),
                map_name,
                files,
            ));
        }
        Self { directories, mirrors, last_seen: Instant::now() }
    }

    async fn stop(mut self, worker: &BlockingWorker) {
        self.mirrors.shutdown().await;
        // On a dead mount the files stay, until a clean-up.
        let _ = worker.run(move || self.directories.iter().for_each(JobDirectory::remove)).await;
    }
}

/// One directory of a job, and its problem in `status`.
struct JobFiles {
    directory: JobDirectory,
    worker: BlockingWorker,
    problem: ScopedReporter,
}

impl JobFiles {
    /// Does the work on another thread, and reports a failure or a delay.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&JobDirectory) -> io::Result<T> + Send + 'static,
    ) -> Option<T> {
        let directory = self.directory.clone();
        let on_late = |error| self.report(Some(&io::Error::from(error)));
        let outcome = self.worker.run_to_end(move || work(&directory), on_late).await;
        let outcome = outcome.unwrap_or_else(|error| Err(error.into()));
        self.report(outcome.as_ref().err());
        outcome.ok()
    }

    fn report(&self, error: Option<&io::Error>) {
        let name = &self.directory.name;
        self.problem
            .report(error.map(|error| format!("cannot write the job files in {name}: {error}")));
    }
}

async fn mirror(
    context: Context,
    clients: ClientPool,
    namespace: String,
    map_name: String,
    files: JobFiles,
) -> Result<()> {
    // If the parent is not mounted, no job can be reading the files.
    if files.run(|directory| Ok(directory.parent.is_dir())).await != Some(true) {
        return Ok(());
    }
    let api = context.api.scoped();
    let client = clients.take(&api).await;
    let maps = kube::Api::namespaced(kube::Client::clone(&client), &namespace);
    let mut watch =
        watch::object(&api, "watch job ConfigMaps", maps, &map_name, context.object_poll());
    let map = watch.next().await?;
    match reconcile_loop(Mirror { files, watch, map }).await? {}
}

struct Mirror {
    files: JobFiles,
    watch: watch::One<ConfigMap>,
    map: Option<ConfigMap>,
}

impl Reconciler for Mirror {
    async fn reconcile(&mut self) -> Result<Outcome> {
        let data = self.map.as_ref().and_then(data_to_mirror).unwrap_or_default();
        let written = self.files.run(move |directory| directory.mirror(&data)).await;
        Ok(if written.is_some() { Outcome::Settled } else { Outcome::Failed })
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        self.watch.update(&mut self.map).await
    }

    /// A new version of the ConfigMap is tried at once.
    async fn wait_to_retry(&mut self, delay: Duration) -> Result<()> {
        timeout(delay, self.wait_for_change()).await.unwrap_or(Ok(()))
    }
}

/// Only a ConfigMap with the label `reset=true` is mirrored.
fn data_to_mirror(map: &ConfigMap) -> Option<BTreeMap<String, String>> {
    let is_labelled = map.labels().get("reset").is_some_and(|value| value == "true");
    if is_labelled { map.data.clone() } else { None }
}
