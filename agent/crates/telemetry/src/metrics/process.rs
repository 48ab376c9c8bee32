//! What the agent and its probes cost the host.

use std::time::Duration;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use procfs::WithCurrentSystemInfo;
use procfs::process::{Process, Stat};

use super::families::Families;
use super::scrape::Scrape;
use super::series;

/// The standard `process_` metrics. The `prometheus` crate's own collector cuts the two times to
/// whole seconds, and an idle agent takes many minutes to use one second of CPU.
pub fn agent(families: &mut Families, started: Duration) {
    let Ok(process) = Process::myself() else { return };
    let Ok(stat) = process.stat() else { return };
    families.counter("process_cpu_seconds_total", "CPU time used", &[], cpu_seconds(&stat));
    let resident = stat.rss_bytes().get() as f64;
    families.gauge("process_resident_memory_bytes", "Resident memory", &[], resident);
    families.gauge("process_virtual_memory_bytes", "Virtual memory", &[], stat.vsize as f64);
    families.gauge("process_threads", "Threads", &[], stat.num_threads as f64);
    // The kernel's own figure moves when the clock is set, which would look like a restart.
    let started = started.as_secs_f64();
    families.gauge("process_start_time_seconds", "When the agent started", &[], started);
    if let Ok(open) = process.fd_count() {
        families.gauge("process_open_fds", "Open file descriptors", &[], open as f64);
    }
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE)
        && limit != RLIM_INFINITY
    {
        families.gauge("process_max_fds", "The limit on open file descriptors", &[], limit as f64);
    }
}

pub fn probes(families: &mut Families, scrape: &Scrape) {
    for (&driver, pid) in &scrape.probe_pids {
        let Some(pid) = pid else { continue };
        let Ok(stat) = Process::new(pid.cast_signed()).and_then(|process| process.stat()) else {
            continue;
        };
        let backend = [("backend", driver.name())];
        let labels = if scrape.snapshot.is_primary(driver) { &[][..] } else { &backend };
        series::PROBE_CPU_SECONDS_TOTAL.add(families, labels, cpu_seconds(&stat));
        series::PROBE_RESIDENT_MEMORY_BYTES.add(families, labels, stat.rss_bytes().get() as f64);
    }
}

fn cpu_seconds(stat: &Stat) -> f64 {
    stat.utime.saturating_add(stat.stime) as f64 / procfs::ticks_per_second() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_seven_standard_process_metrics_are_found() {
        let mut families = Families::default();
        agent(&mut families, Duration::ZERO);
        assert_eq!(families.into_vec().len(), 7);
    }
}
