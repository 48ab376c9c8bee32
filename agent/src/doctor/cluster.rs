//! Access to the API server, permissions, and the clock.

use std::collections::BTreeMap;

use super::{Evidence, Finding};

const WARN_SECONDS: u64 = 5;
const FAIL_SECONDS: u64 = 60;
const UNUSED: &str = "the API server is not used without node-name or NODE_NAME";

fn not_asked(evidence: &Evidence) -> Finding {
    let unused = evidence.api.answers.is_none();
    Finding::skipped(if unused { UNUSED } else { "the API server was not reached" })
}

pub fn access(Evidence { api, settings, .. }: &Evidence) -> Finding {
    let url = api.config.as_ref().map(|config| format!("{}: ", config.cluster_url));
    let (url, name) = (url.unwrap_or_default(), settings.node_name.as_deref().unwrap_or_default());
    match api.answers.as_ref().map(|answers| answers.as_ref().map(|it| &it.node)) {
        None => Finding::skipped(UNUSED),
        Some(Ok(Ok(Some(_)))) => Finding::pass(format!("{url}answers, and has node {name}")),
        Some(Ok(Ok(None))) => Finding::fail(
            format!("{url}has no node {name:?}"),
            "Set NODE_NAME from spec.nodeName, or node-name to the name in `kubectl get nodes`.",
        ),
        Some(Ok(Err(why))) => {
            Finding::fail(format!("{url}cannot read the node: {why}"), "Mend `rbac` first.")
        }
        Some(Err(why)) => Finding::fail(
            format!("{url}{why}"),
            if api.config.is_none() {
                "Mount the service account's token in the pod, or set KUBECONFIG."
            } else if why.contains("Unauthorized") {
                "The credentials were refused. Recreate the agent's pod, or renew the kubeconfig."
            } else if why.to_lowercase().contains("certificate") {
                "Check this node's clock and the cluster CA, and run `kubeadm certs check-expiration` on the control plane."
            } else {
                "Check that the API server runs, and that kube-proxy, network policies and HTTPS_PROXY let this node reach it."
            },
        ),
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
    let mut denied = BTreeMap::<_, Vec<_>>::new();
    for (need, _) in reviews.iter().filter(|(_, allowed)| !allowed) {
        let path: Vec<_> = need.resource.iter().chain(&need.subresource).cloned().collect();
        let group = need.group.as_deref().unwrap_or_default();
        denied
            .entry((group, path.join("/"), &need.namespace))
            .or_default()
            .extend(need.verb.clone());
    }
    let findings = denied.into_iter().map(|((group, resource, namespace), mut verbs)| {
        verbs.sort();
        verbs.dedup();
        let verbs = verbs.join(", ");
        let role = namespace.as_ref().map_or("ClusterRole".into(), |it| format!("Role in {it}"));
        Finding::fail(
            format!("may not {verbs} {resource}"),
            format!(
                r#"Add to the agent's {role}: {{apiGroups: ["{group}"], resources: [{resource}], verbs: [{verbs}]}}"#
            ),
        )
    });
    let allowed = || format!("all {} kinds of request are allowed", reviews.len());
    findings.reduce(Finding::and).unwrap_or_else(|| Finding::pass(allowed()))
}

pub fn clock(evidence: &Evidence) -> Finding {
    let Some(answers) = evidence.api.answered() else { return not_asked(evidence) };
    let Some(ahead) = answers.clock_ahead else {
        return Finding::skipped("the API server sent no Date header");
    };
    let (apart, side) = (ahead.unsigned_abs(), if ahead > 0 { "ahead of" } else { "behind" });
    let seen = format!("{apart}s {side} the API server's");
    let cure = "Synchronise this node and the control plane: `timedatectl set-ntp true`, `chronyc tracking`.";
    match apart {
        ..=WARN_SECONDS => Finding::pass(format!("within {WARN_SECONDS}s of the API server's")),
        _ if apart <= FAIL_SECONDS => Finding::warn(seen, cure),
        _ => Finding::fail(seen, cure),
    }
}
