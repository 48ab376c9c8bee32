//! A node's requests, from the API server's audit log.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::lab;
use crate::node::Node;

/// Since the node's start.
pub struct Requests {
    /// Each as a verb and a resource, in order of arrival.
    pub received: Vec<String>,
    pub open_watches: usize,
    /// A second. Each watch is made again when the timeout that it asked for is over.
    pub renewals: f64,
}

impl Requests {
    pub fn of(node: &Node) -> Result<Self> {
        let log = fs::read_to_string(format!("{}/audit.log", lab::FOLDER))?;
        let quoted = format!(r#""authentication.kubernetes.io/node-name":["{}"]"#, node.name);
        let (mut received, mut watches) = (Vec::new(), BTreeMap::new());
        for line in
            log.split_inclusive('\n').filter(|line| line.ends_with('\n') && line.contains(&quoted))
        {
            let entry: Value = serde_json::from_str(line)?;
            let text = |pointer| entry.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
            let (verb, id) = (text("/verb"), text("/auditID").to_owned());
            if text("/stage") == "RequestReceived" {
                let resource = [text("/objectRef/resource"), text("/objectRef/subresource")];
                received.push(format!("{verb} {}", resource.join("/").trim_end_matches('/')));
                if verb == "watch" {
                    watches.insert(
                        id,
                        timeout(text("/requestURI")).context("a watch has no timeout")?,
                    );
                }
            } else {
                // A side that is being refused would not show its true load.
                let refused = entry["responseStatus"]["code"] == 403;
                ensure!(!refused, "{}: may not {verb} {}", node.label(), text("/requestURI"));
                watches.remove(&id);
            }
        }
        ensure!(!received.is_empty(), "{}: nothing in the audit log", node.label());
        let renewals = watches.values().map(|seconds| seconds.recip()).sum();
        Ok(Self { received, open_watches: watches.len(), renewals })
    }

    pub fn since(&self, earlier: &Self) -> &[String] {
        &self.received[earlier.received.len()..]
    }
}

fn timeout(uri: &str) -> Option<f64> {
    uri.split(['?', '&'])
        .find_map(|parameter| parameter.strip_prefix("timeoutSeconds="))?
        .parse()
        .ok()
}

/// Counts the requests by kind, such as `3 create events, 1 patch nodes`.
pub fn summary(requests: &[String]) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for request in requests {
        *counts.entry(request).or_default() += 1;
    }
    counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect::<Vec<_>>().join(", ")
}
