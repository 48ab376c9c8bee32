//! What Helm renders for a file of values, without a cluster.

use std::fs;

use serde_json::Value;

use crate::chart::CHART;
use crate::lab::{node_lab, stdout};

#[derive(Debug)]
pub struct Rendered(pub Vec<Value>);

/// The objects of a release in `kube-system`, or Helm's error.
pub fn render(values: &str) -> Result<Rendered, String> {
    render_in("kube-system", values)
}

pub fn render_in(namespace: &str, values: &str) -> Result<Rendered, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values).unwrap();
    let mut helm = node_lab();
    helm.args(["helm", "template", "any-name", CHART, "-n", namespace, "-f"]).arg(file.path());
    Ok(Rendered(serde_saphyr::from_multiple(&stdout(helm.output().unwrap())?).unwrap()))
}

impl Rendered {
    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    pub fn one(&self, kind: &str, name: &str) -> &Value {
        let found = self.all(kind).find(|object| object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} named {name}"))
    }

    /// The pod template of a DaemonSet.
    pub fn pod(&self, name: &str) -> &Value {
        &self.one("DaemonSet", name)["spec"]["template"]
    }

    pub fn settings(&self, name: &str) -> Value {
        let text = self.one("ConfigMap", name)["data"]["config.yaml"].as_str().unwrap();
        serde_saphyr::from_str(text).unwrap()
    }
}
