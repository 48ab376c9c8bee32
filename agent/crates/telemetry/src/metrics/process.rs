//! What the agent and its probes cost the host.

use std::sync::OnceLock;

use procfs::WithCurrentSystemInfo;
use procfs::process::{Process, Stat};
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;

use super::families::Families;
use super::scrape::Scrape;

/// The values come from [`ProcessCollector`], but for the two times, which it cuts to whole
/// seconds. An idle agent takes many minutes to use one second of CPU.
pub fn agent(families: &mut Families) {
    let Ok(stat) = Process::myself().and_then(|process| process.stat()) else { return };
    let collected = ProcessCollector::new(stat.pid, "").collect();
    let copy_gauge = |families: &mut Families, name: &str, help: &str| {
        let family = collected.iter().find(|family| family.name() == name);
        let Some(metric) = family.and_then(|family| family.get_metric().first()) else { return };
        // The collector gives 0 for a value that it cannot read. None of these can really be 0.
        let value = metric.get_gauge().get_value();
        if value > 0.0 {
            families.gauge(name, help, &[], value);
        }
    };
    families.counter("process_cpu_seconds_total", "CPU time used", &[], cpu_seconds(&stat));
    copy_gauge(families, "process_resident_memory_bytes", "Resident memory");
    copy_gauge(families, "process_virtual_memory_bytes", "Virtual memory");
    copy_gauge(families, "process_threads", "Threads");
    if let Some(boot) = boot_time() {
        let started = boot as f64 + seconds(stat.starttime);
        families.gauge("process_start_time_seconds", "When the agent started", &[], started);
    }
    copy_gauge(families, "process_open_fds", "Open file descriptors");
    copy_gauge(families, "process_max_fds", "The limit on open file descriptors");
}

pub fn probes(families: &mut Families, scrape: &Scrape) {
    for (&driver, pid) in &scrape.probe_pids {
        let Some(pid) = pid else { continue };
        let Ok(stat) = Process::new(pid.cast_signed()).and_then(|process| process.stat()) else {
            continue;
        };
        let backend = [("backend", driver.name())];
        let labels = if scrape.snapshot.is_primary(driver) { &[][..] } else { &backend };
        families.counter(
            "npu_agent_probe_cpu_seconds_total",
            "CPU time used by the process that now holds the driver",
            labels,
            cpu_seconds(&stat),
        );
        families.gauge(
            "npu_agent_probe_resident_memory_bytes",
            "Resident memory of the process that now holds the driver",
            labels,
            stat.rss_bytes().get() as f64,
        );
    }
}

/// In Unix seconds. The kernel's answer moves when the clock is set, and a start time that moved
/// would look like a restart, so the first answer is kept.
fn boot_time() -> Option<u64> {
    static BOOT_TIME: OnceLock<u64> = OnceLock::new();
    if let Some(known) = BOOT_TIME.get() {
        return Some(*known);
    }
    let read = procfs::boot_time_secs().ok()?;
    Some(*BOOT_TIME.get_or_init(|| read))
}

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / procfs::ticks_per_second() as f64
}

fn cpu_seconds(stat: &Stat) -> f64 {
    seconds(stat.utime.saturating_add(stat.stime))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_seven_standard_process_metrics_are_found() {
        let mut families = Families::default();
        agent(&mut families);
        assert_eq!(families.into_vec().len(), 7);
    }
}
