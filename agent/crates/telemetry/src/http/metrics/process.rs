//! What the agent and its probe cost the host.

use procfs::WithCurrentSystemInfo;
use procfs::process::{LimitValue, Process, Stat};

use super::page::Page;
use npu_agent_engine::NodeReader;

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / procfs::ticks_per_second() as f64
}

fn cpu_seconds(stat: &Stat) -> f64 {
    seconds(stat.utime.saturating_add(stat.stime))
}

pub fn agent(page: &mut Page) {
    let Ok(process) = Process::myself() else { return };
    if let Ok(stat) = process.stat() {
        page.counter("process_cpu_seconds_total", "CPU time used", &[], cpu_seconds(&stat));
        for (name, help, value) in [
            ("process_resident_memory_bytes", "Resident memory", stat.rss_bytes().get() as f64),
            ("process_virtual_memory_bytes", "Virtual memory", stat.vsize as f64),
            ("process_threads", "Threads", stat.num_threads as f64),
        ] {
            page.gauge(name, help, &[], value);
        }
        if let Ok(boot) = procfs::boot_time_secs() {
            let started = boot as f64 + seconds(stat.starttime);
            page.gauge("process_start_time_seconds", "When the agent started", &[], started);
        }
    }
    if let Ok(count) = process.fd_count() {
        page.gauge("process_open_fds", "Open file descriptors", &[], count as f64);
    }
    if let Ok(LimitValue::Value(limit)) = process.limits().map(|it| it.max_open_files.soft_limit) {
        page.gauge("process_max_fds", "The limit on open file descriptors", &[], limit as f64);
    }
}

pub fn probe(page: &mut Page, reader: &NodeReader) {
    let snapshot = reader.current();
    for (driver, pid) in reader.probes.borrow().iter() {
        let stat = pid.and_then(|pid| Process::new(pid.cast_signed()).ok()?.stat().ok());
        let Some(stat) = stat else { continue };
        let name = (!snapshot.is_primary(*driver)).then_some(("backend", driver.name()));
        let help = "CPU time used by the process that now holds the driver";
        page.counter(
            "npu_agent_probe_cpu_seconds_total",
            help,
            name.as_slice(),
            cpu_seconds(&stat),
        );
        let help = "Resident memory of the process that now holds the driver";
        let bytes = stat.rss_bytes().get() as f64;
        page.gauge("npu_agent_probe_resident_memory_bytes", help, name.as_slice(), bytes);
    }
}
