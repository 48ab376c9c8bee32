//! `doctor`: each check where it passes, and where it names a cure.

mod cluster;
mod components;
mod driver;
mod eviction;
mod host;
mod permissions;

use std::fs;

use serde_json::Value;
use tokio::process::Command;
use tokio::time::timeout;

use crate::node::*;

pub struct Report(Value);

impl Report {
    /// The real disk may be full, so the exit code is compared with the checks.
    async fn of(command: &mut Command) -> Self {
        let output = timeout(PATIENCE, command.output()).await.unwrap().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
        let checks = report["checks"].as_array().unwrap();
        let ok = checks.iter().all(|check| check["status"] != "fail");
        assert_eq!((output.status.success(), &report["ok"]), (ok, &ok.into()), "{report:#}");
        for check in
            checks.iter().filter(|check| check["status"] == "fail" || check["status"] == "warn")
        {
            assert!(check["cures"][0].is_string(), "{check}");
        }
        Self(report)
    }

    /// `words` are in what was seen, or in a cure.
    #[track_caller]
    pub fn has(&self, name: &str, status: &str, words: &[&str]) -> &Self {
        let check = self.0["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
        let check = check.unwrap();
        let said = format!("{} {}", check["seen"], check["cures"]);
        assert!(
            check["status"] == status && words.iter().all(|word| said.contains(word)),
            "{check:#}"
        );
        self
    }
}

pub async fn doctor(node: &Node, flags: &[&str]) -> Report {
    Report::of(node.command(&["doctor", "--json"]).args(flags)).await
}

fn put(node: &Node, path: &str, contents: &str) {
    let path = node.host_path(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}
