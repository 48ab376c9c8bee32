//! All the processes of one side, with their children: their CPU time, wake-ups and memory.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Kills its processes when dropped.
pub struct Cgroup(PathBuf);

/// A reading of the CPU time used so far.
#[derive(Clone, Copy)]
pub struct CpuTime {
    used: Duration,
    at: Instant,
}

impl CpuTime {
    pub fn cores_since(self, earlier: Self) -> f64 {
        (self.used - earlier.used).div_duration_f64(self.at - earlier.at)
    }
}

/// How often each thread has gone to sleep, and so been woken. It keeps the last count of a thread
/// that has ended. A thread that lives only between two readings is missed, as `hccn_tool` is.
#[derive(Default)]
pub struct WakeUps(BTreeMap<String, u64>);

impl WakeUps {
    /// Returns the sum so far.
    pub fn read(&mut self, cgroup: &Cgroup) -> Result<u64> {
        for thread in fs::read_to_string(cgroup.0.join("tasks"))?.lines() {
            // The thread may have ended meanwhile.
            let Ok(status) = fs::read_to_string(format!("/proc/{thread}/status")) else { continue };
            let count =
                status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            let count = count.context("the kernel counts no context switches")?.trim().parse()?;
            self.0.insert(thread.to_owned(), count);
        }
        Ok(self.0.values().sum())
    }
}

impl Cgroup {
    pub fn new(name: &str) -> Result<Self> {
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let mut mounts = own.lines().filter_map(|line| line.split(':').nth(1));
        let mount =
            mounts.find(|mount| mount.contains("cpuacct")).context("no cpuacct controller")?;
        let folder = PathBuf::from(format!("/sys/fs/cgroup/{mount}/{name}"));
        fs::create_dir(&folder)?;
        Ok(Self(folder))
    }

    pub fn add(&self, pid: u32) -> Result<()> {
        Ok(fs::write(self.0.join("cgroup.procs"), pid.to_string())?)
    }

    /// Of processes that have ended, too.
    pub fn cpu_time(&self) -> Result<CpuTime> {
        let nanoseconds = fs::read_to_string(self.0.join("cpuacct.usage"))?.trim().parse()?;
        Ok(CpuTime { used: Duration::from_nanos(nanoseconds), at: Instant::now() })
    }

    /// The sum of their proportional set sizes, in bytes.
    pub fn pss(&self) -> Result<f64> {
        let of = |pid| -> Option<f64> {
            // A child may have ended meanwhile.
            let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
            let line = rollup.lines().find_map(|line| line.strip_prefix("Pss:"))?;
            line.trim_end_matches("kB").trim().parse().ok()
        };
        let kibibytes: f64 = self.pids()?.into_iter().filter_map(of).sum();
        ensure!(kibibytes > 0.0, "cannot read the memory of any process");
        Ok(kibibytes * 1024.0)
    }

    fn pids(&self) -> Result<Vec<i32>> {
        let list = fs::read_to_string(self.0.join("cgroup.procs"))?;
        Ok(list.lines().map(str::parse).collect::<Result<_, _>>()?)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A process outside the lab's namespace would be listed as 0.
        for pid in self.pids().unwrap_or_default().into_iter().filter(|pid| *pid > 0) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}
