//! Finds the pod whose agent serves a node.

use std::io;
use std::process::{Command, Output, Stdio};

use k8s_openapi::api::core::v1::{Node, Pod};
use npu_agent_api::Access;
use serde::Deserialize;
use thiserror::Error;

use super::agent_pod::AgentPod;

#[derive(Debug, Error)]
pub enum FindError {
    #[error("--node needs kubectl in PATH")]
    Kubectl(#[from] io::Error),
    #[error(
        "cannot list the pods on node {0}. If you may list only those of the agent's namespace, name it with -n"
    )]
    Listing(String),
    #[error("the cluster has no node {0}; `kubectl get nodes` lists them")]
    NoNode(String),
    #[error(
        "node {0} is not Ready, so its agent cannot be reached; see `kubectl describe node {0}`"
    )]
    NodeNotReady(String),
    #[error(
        "node {node} has no pod of npu-agent in {searched}. Check that it is installed, and that its \
         DaemonSet's selector and tolerations admit this node"
    )]
    NoAgent { node: String, searched: String },
    #[error(
        "the agent on node {node} is not running: {why}. See `kubectl logs -n {namespace} {pod}`, \
         also with --previous"
    )]
    Stopped { node: String, namespace: String, pod: String, why: String },
    #[error("node {node} runs the vendor's device plugin, in {pod}, which takes no commands")]
    VendorImage { node: String, pod: String },
}

#[derive(Deserialize)]
struct PodList {
    items: Vec<Pod>,
}

/// `kubectl exec` up to the name of our program. Its arguments are passed on with no shell.
pub fn exec(access: &Access, agent: &AgentPod, flags: &[&str]) -> Command {
    let mut kubectl = access.kubectl();
    kubectl.args(["exec", "--namespace", &agent.namespace, &agent.name]);
    kubectl.args(["--container", &agent.container]).args(flags).args(["--", "npu-agent"]);
    kubectl
}

pub fn find(access: &Access, node: &str) -> Result<AgentPod, FindError> {
    let (stopped, running): (Vec<_>, Vec<_>) = AgentPod::among(&pods_on(access, node)?)
        .into_iter()
        .partition(|agent| agent.stopped.is_some());
    if !running.iter().any(|agent| agent.ready) {
        check_node(access, node)?;
    }
    let mut ours = Vec::new();
    let mut vendors = None;
    for agent in running {
        if agent.from_vendor_manifest && lacks_our_program(&probe(access, &agent, &["--version"])?)
        {
            vendors = Some(agent);
        } else {
            ours.push(agent);
        }
    }
    // During a rollout there can be two, and only the one that holds the state answers.
    if ours.len() > 1 {
        let answers =
            |agent| probe(access, agent, &["status"]).is_ok_and(|run| run.status.success());
        let holder = ours.iter().position(answers).unwrap_or(0);
        ours.swap(0, holder);
    }
    if let Some(agent) = ours.into_iter().next() {
        return Ok(agent);
    }
    let node = node.to_owned();
    Err(match (stopped.into_iter().next(), vendors) {
        (Some(AgentPod { namespace, name, stopped, .. }), _) => {
            FindError::Stopped { node, namespace, pod: name, why: stopped.unwrap_or_default() }
        }
        (None, Some(agent)) => {
            FindError::VendorImage { node, pod: format!("{}/{}", agent.namespace, agent.name) }
        }
        (None, None) => {
            let named = access.namespace.as_ref().map(|namespace| format!("namespace {namespace}"));
            FindError::NoAgent { node, searched: named.unwrap_or("any namespace".to_owned()) }
        }
    })
}

/// Kubectl's own errors and login prompts go straight to the user.
fn pods_on(access: &Access, node: &str) -> Result<Vec<Pod>, FindError> {
    let scope = match &access.namespace {
        Some(namespace) => format!("--namespace={namespace}"),
        None => "--all-namespaces".to_owned(),
    };
    let on_node = format!("--field-selector=spec.nodeName={node}");
    let output =
        access.kubectl().args(["get", "pods", &scope, &on_node, "--output=json"]).output()?;
    // As text, since `from_slice` would add a second copy of the large parser of a Pod.
    match serde_json::from_str(&String::from_utf8_lossy(&output.stdout)) {
        Ok(PodList { items }) if output.status.success() => Ok(items),
        _ => Err(FindError::Listing(node.to_owned())),
    }
}

/// Passes if the user may not read the node.
fn check_node(access: &Access, name: &str) -> Result<(), FindError> {
    let mut kubectl = access.kubectl();
    kubectl.args(["get", "node", name, "--ignore-not-found", "--output=json"]);
    let output = kubectl.stderr(Stdio::null()).output()?;
    if output.status.success() && output.stdout.is_empty() {
        return Err(FindError::NoNode(name.to_owned()));
    }
    let text = String::from_utf8_lossy(&output.stdout);
    let node: Node = serde_json::from_str(&text).unwrap_or_default();
    let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
    // A kubelet that reports `False` is alive, and can still run a command.
    if conditions.iter().any(|ready| ready.type_ == "Ready" && ready.status == "Unknown") {
        return Err(FindError::NodeNotReady(name.to_owned()));
    }
    Ok(())
}

/// Runs our program in the pod, and shows the user nothing.
pub fn probe(access: &Access, agent: &AgentPod, words: &[&str]) -> io::Result<Output> {
    exec(access, agent, &[]).args(words).stderr(Stdio::piped()).output()
}

fn lacks_our_program(probe: &Output) -> bool {
    // Docker reports a failed exec on standard output, and other runtimes on standard error.
    let said = String::from_utf8_lossy(&[&*probe.stdout, &*probe.stderr].concat()).into_owned();
    !probe.status.success() && said.contains("executable file") && said.contains("not found")
}
