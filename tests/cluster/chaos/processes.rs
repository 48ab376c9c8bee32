//! The node's processes and containers, read from its `/proc`.

use std::fs;
use std::path::PathBuf;

use super::Chips;
use super::testbed::Testbed;

/// In the environment of our pods' containers, with the pod's name.
pub const JOB_VARIABLE: &str = "CHAOS_JOB";

/// A live container of one of our pods, as the kernel has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub pod: String,
    pub pid: i32,
    /// Containerd's.
    pub id: String,
    /// By its device nodes.
    pub chips: Chips,
}

impl Testbed {
    pub fn process_file(&self, pid: i32, name: &str) -> PathBuf {
        self.root.join(format!("proc/{pid}/{name}"))
    }

    pub fn pids(&self) -> impl Iterator<Item = i32> {
        let entries = fs::read_dir(self.root.join("proc")).unwrap().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    /// The processes whose first arguments, each ended by a NUL, are `start`.
    fn processes(&self, start: &str) -> Vec<i32> {
        let arguments = |pid| fs::read(self.process_file(pid, "cmdline")).unwrap_or_default();
        self.pids().filter(|pid| arguments(*pid).starts_with(start.as_bytes())).collect()
    }

    /// The PID on the node of `npu-agent VERB`.
    pub fn pid_of(&self, verb: &str) -> Option<i32> {
        self.processes(&format!("npu-agent\0{verb}\0")).into_iter().min()
    }

    /// Kills each `npu-agent VERB` on the node. One may end by itself first.
    pub fn kill_all(&self, verb: &str) {
        for pid in self.processes(&format!("npu-agent\0{verb}\0")) {
            let _ = self.node.try_sh(&format!("kill -KILL {pid}"));
        }
    }

    /// The agent's processes that have the driver's library loaded.
    pub fn driver_users(&self) -> Vec<i32> {
        let mut pids = self.processes("npu-agent\0");
        pids.retain(|pid| {
            let maps = fs::read_to_string(self.process_file(*pid, "maps"));
            maps.is_ok_and(|maps| maps.contains("libdcmi.so"))
        });
        pids
    }

    pub fn containers(&self) -> Vec<Container> {
        let container = |pid| {
            let read = |name| fs::read_to_string(self.process_file(pid, name)).ok();
            let environment = read("environ")?;
            let mut variables =
                environment.split('\0').filter_map(|variable| variable.split_once('='));
            let pod = variables.find(|(name, _)| *name == JOB_VARIABLE)?.1.to_owned();
            let groups = read("cgroup")?;
            let id = groups.lines().find(|line| line.contains(":memory:"))?.rsplit('/').next()?;
            let nodes = fs::read_dir(self.process_file(pid, "root/dev")).ok()?.flatten();
            let chips = nodes.filter_map(|entry| {
                entry.file_name().to_str()?.strip_prefix("davinci")?.parse().ok()
            });
            let found = Container { pod, pid, id: id.to_owned(), chips: chips.collect() };
            // A process that is exiting gives incomplete reads. Keep the result only if its
            // environment still reads the same.
            read("environ").filter(|reread| *reread == environment).map(|_| found)
        };
        self.processes("sleep\0").into_iter().filter_map(container).collect()
    }
}
