//! Access to the API server, permissions, and the clock.

use std::collections::{BTreeMap, BTreeSet};

use super::api::{Answers, ApiError};
use super::evidence::Evidence;
use super::report::Finding;

/// A clock that is further than this from the API server's gives a warning, or a failure.
const WARN_SECONDS: u64 = 5;
const FAIL_SECONDS: u64 = 60;
const UNUSED: &str = "the API server is not used without node-name or NODE_NAME";

fn not_asked(evidence: &Evidence) -> Finding {
    let unused = evidence.api.answers.is_none();
    Finding::skipped(if unused { UNUSED } else { "the API server was not reached" })
}

pub fn access(Evidence { api, settings, .. }: &Evidence) -> Finding {
    let url = api.config.as_ref().map(|config| format!("{}: ", config.cluster_url));
    let url = url.unwrap_or_default();
    let name = settings.node_name.as_deref().unwrap_or_default();
    let node = match &api.answers {
        None => return Finding::skipped(UNUSED),
        Some(Ok(Answers { node, .. })) => node,
        Some(Err(error)) => {
            let cure = cure_for_access(error, api.config.is_some());
            return Finding::fail(format!("{url}{error}"), cure);
        }
    };
    match node {
        Ok(Some(_)) => Finding::pass(format!("{url}answers, and has node {name}")),
        Ok(None) => Finding::fail(
            format!("{url}has no node {name:?}"),
            "Set NODE_NAME from spec.nodeName, or node-name to the name in `kubectl get nodes`.",
        ),
        Err(why) => {
            Finding::fail(format!("{url}cannot read the node: {why}"), "Mend `rbac` first.")
        }
    }
}

fn cure_for_access(error: &ApiError, has_config: bool) -> &'static str {
    let why = error.to_string();
    if !has_config {
        "Mount the service account's token in the pod, or set KUBECONFIG."
    } else if why.contains("Unauthorized") {
        "The credentials were refused. Recreate the agent's pod, or renew the kubeconfig."
    } else if why.to_lowercase().contains("certificate") {
        "Check this node's clock and the cluster CA, and run `kubeadm certs check-expiration` on the control plane."
    } else {
        "Check that the API server runs, and that kube-proxy, network policies and HTTPS_PROXY let this node reach it."
    }
}

pub fn rbac(evidence: &Evidence) -> Finding {
    let reviews = match evidence.api.answered().map(|answers| &answers.reviews) {
        None => return not_asked(evidence),
        Some(Ok(reviews)) => reviews,
        Some(Err(why)) => {
            let cure = "Let the agent create selfsubjectaccessreviews, as system:basic-user does.";
            return Finding::warn(format!("cannot ask: {why}"), cure);
        }
    };
    // Grouped as the rules of a role are, so that each cure can be pasted into one.
    let mut denied_verbs = BTreeMap::<_, BTreeSet<&str>>::new();
    for review in reviews.iter().filter(|review| !review.allowed) {
        let request = &review.request;
        let group = request.group.as_deref().unwrap_or_default();
        let rule = (group, review.resource(), &request.namespace);
        denied_verbs.entry(rule).or_default().extend(request.verb.as_deref());
    }
    let findings = denied_verbs.into_iter().map(|((group, resource, namespace), verbs)| {
        let verbs = Vec::from_iter(verbs).join(", ");
        let role = match namespace {
            Some(namespace) => format!("Role in {namespace}"),
            None => "ClusterRole".to_owned(),
        };
        Finding::fail(
            format!("may not {verbs} {resource}"),
            format!(
                r#"Add to the agent's {role}: {{apiGroups: ["{group}"], resources: [{resource}], verbs: [{verbs}]}}"#
            ),
        )
    });
    Finding::combine(findings).unwrap_or_else(|| {
        Finding::pass(format!("all {} kinds of request are allowed", reviews.len()))
    })
}

pub fn clock(evidence: &Evidence) -> Finding {
    let Some(answers) = evidence.api.answered() else { return not_asked(evidence) };
    let Some(ahead) = answers.clock_ahead else {
        return Finding::skipped("the API server sent no Date header");
    };
    let apart = ahead.unsigned_abs();
    let side = if ahead > 0 { "ahead of" } else { "behind" };
    let seen = format!("{apart}s {side} the API server's");
    let cure = "Synchronise this node and the control plane: `timedatectl set-ntp true`, `chronyc tracking`.";
    if apart <= WARN_SECONDS {
        Finding::pass(format!("within {WARN_SECONDS}s of the API server's"))
    } else {
        Finding::fail_or_warn(apart > FAIL_SECONDS, seen, cure)
    }
}
