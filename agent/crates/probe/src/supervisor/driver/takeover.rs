//! Starts a probe, and lets it take over.
//!
//! A new probe starts beside the one that it replaces, and takes over only once the chips have
//! answered it. So a slow or failed start never interrupts a chip's health reports.

use std::ffi::OsString;
use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use npu_agent_model::{
    BackendKind, Discovery, DriverState, Input, Observation, ReopenReason, ReportedHealth,
};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::debug;

use super::{MAX_STUCK_PROBES, REPLACED, Supervisor};
use crate::protocol::ProbeConfig;
use crate::supervisor::library_path::library_path;
use crate::supervisor::open_probes::Role;
use crate::supervisor::presence::{has_ascend_devices, is_absent};
use crate::supervisor::process::Probe;

/// What the host's files say about starting a probe.
pub(super) enum HostState {
    NothingToServe,
    Ready { library_path: OsString },
}

impl Supervisor {
    pub(super) fn may_start(&self) -> bool {
        if self.opening.is_some() || !self.inspection.is_empty() {
            return false;
        }
        // During a pause, a start only waits for the switches' probe to end and looks at the host's
        // files. Then it reports the driver closed.
        if self.must_close() {
            return !self.reported_closed && self.close_time().is_none() && self.dying.is_empty();
        }
        if self.open.serving.is_none() {
            return self.dying.len() < MAX_STUCK_PROBES;
        }
        let wanted = self.reopen_reason.is_some()
            || (!self.open.retained_chips().is_empty()
                && self.view_matches(|view| !view.mid_reset));
        // Optional restarts are skipped while a killed probe is stuck in the kernel, so that a
        // crash can still be handled.
        wanted && self.dying.is_empty()
    }

    /// If a new probe took over during a partition call, the call's outcome would be unknown. So
    /// the start waits for the call, unless the call hangs.
    pub(super) fn start_time(&self) -> Instant {
        if self.pending_partition_commands.is_empty() {
            return self.next_start;
        }
        self.next_start.max(self.last_partition_command + self.config.timing.answer_timeout)
    }

    /// The driver's files may be on a dead mount, and the serving probe must be heard meanwhile. So
    /// another thread reads them, and [`Self::start_probe`] gets the result.
    pub(super) fn inspect_host(&mut self) {
        let (driver, config, worker) = (self.driver, self.config.clone(), self.host_files.clone());
        // Known chips that vanish are a failure and not an absence, until an operator releases them.
        let has_chips = self.reader.current().chips_under(driver).next().is_some();
        let counters = self.engine.activity.counters.clone();
        let inspect = move || {
            let absent = !has_chips && is_absent(driver, &config);
            if driver == BackendKind::Ascend {
                let found = has_chips || (!absent && has_ascend_devices(&config));
                counters.has_ascend_devices.store(found, Ordering::Relaxed);
            }
            if absent {
                return Ok(HostState::NothingToServe);
            }
            let library_path = library_path(&ProbeConfig::for_driver(driver, &config, false))?;
            Ok(HostState::Ready { library_path })
        };
        let alarm_probes = self.must_close().then(|| self.engine.activity.alarm_probes.clone());
        self.inspection.spawn(async move {
            if let Some(probes) = alarm_probes {
                probes.closed().await;
            }
            worker.run(inspect).await?
        });
    }

    pub(super) async fn start_probe(&mut self, host: Result<HostState>) {
        // A reset or a partition call may have begun since the inspection did.
        if !self.may_start() || self.start_time() > Instant::now() {
            return;
        }
        let started = match host {
            Ok(HostState::NothingToServe) => return self.idle().await,
            _ if self.must_close() => return self.report_closed().await,
            Ok(HostState::Ready { library_path }) => {
                self.set_absent(false).await;
                let check_boot = self.view().checking_boot;
                let config = ProbeConfig::for_driver(self.driver, &self.config, check_boot);
                Probe::spawn(&config, &library_path)
            }
            Err(error) => {
                // The failure replaces the absence in the core.
                self.absent = false;
                Err(error)
            }
        };
        match started {
            Ok(probe) => self.opening = Some(probe),
            Err(error) => {
                self.fail_opening(format!("cannot start the driver's process: {error:#}")).await;
            }
        }
    }

    async fn idle(&mut self) {
        self.set_absent(true).await;
        for role in [Role::Serving, Role::Retained] {
            if let Some(probe) = self.open.take(role) {
                self.kill(probe);
            }
        }
        self.publish_pid();
        self.next_start = Instant::now() + self.config.timing.intervals().absent_driver_check;
    }

    async fn set_absent(&mut self, absent: bool) {
        if absent != self.absent {
            self.absent = absent;
            let state = if absent { DriverState::Absent } else { DriverState::Opening };
            self.engine.send([Input::DriverNotOpen(self.driver, state)]).await;
        }
    }

    /// `None` means that the opening probe has ended. An error stops the agent.
    pub(super) async fn handle_opening_observation(
        &mut self,
        observation: Option<Observation>,
    ) -> Result<()> {
        let replaces_another = self.open.serving.is_some();
        match observation {
            // Once the agent has served, a conflict only withholds the chip that has it.
            Some(Observation::Conflict(why)) if !self.ever_opened => bail!(why),
            Some(Observation::Unavailable(why)) => self.fail_opening(why).await,
            Some(Observation::Discovery(_)) => {}
            // This gives the chips more time to answer, so it cannot wait for the takeover.
            Some(slow @ Observation::Slow(_)) => self.forward(vec![slow]).await,
            // Both probes get each event, and it must not count twice. The new probe's copy is
            // used only if the serving probe delivers none.
            Some(event @ Observation::Event(..)) if replaces_another => {
                if self.reopen_reason == Some(ReopenReason::DriverSilent)
                    || self.view().no_events.is_some()
                {
                    self.engine.send([Input::Driver(event)]).await;
                }
            }
            Some(Observation::Health(..) | Observation::Answered(_)) if replaces_another => {}
            Some(observation) => self.held_back.push(observation),
            None => {
                let Some(probe) = &mut self.opening else { return Ok(()) };
                let why = probe.exit_reason().await;
                self.fail_opening(why).await;
            }
        }
        Ok(())
    }

    /// Whether the opening probe has yet to describe a chip that answers the serving probe.
    fn lags_behind_serving(&self, discovery: &Discovery) -> bool {
        let snapshot = self.reader.current();
        let mut answering = snapshot
            .chips_under(self.driver)
            .filter(|chip| chip.reported != ReportedHealth::Unknown);
        self.open.serving.is_some() && answering.any(|chip| discovery.awaits(&chip.device.id))
    }

    pub(super) async fn promote_if_ready(&mut self) {
        let discovery = self.opening.as_ref().and_then(|probe| probe.discovery.as_ref());
        if discovery.is_none_or(|discovery| self.lags_behind_serving(discovery)) {
            return;
        }
        let Some(successor) = self.opening.take() else { return };
        if let Some(old) = &mut self.open.serving {
            let mut unread = old.take_unread().await;
            unread.retain(|observation| !matches!(observation, Observation::Discovery(_)));
            self.forward(unread).await;
        }
        for unneeded in self.open.promote(successor, &self.reader) {
            self.close(unneeded, REPLACED).await;
        }
        self.publish_pid();
        self.abandon_partition_commands(REPLACED).await;
        let reopened = self.ever_opened;
        self.ever_opened = true;
        if reopened {
            self.engine.activity.counters.probe_restarts.fetch_add(1, Ordering::Relaxed);
        }
        self.next_start = Instant::now() + self.reopen_backoff.next_delay();
        // These go as one message, so that kubelet's first list already reflects a health check.
        let mut observations = std::mem::take(&mut self.held_back);
        observations.extend(self.open.discovery().map(Observation::Discovery));
        self.forward(observations).await;
        // Pods may have been listed for another driver's chips, before these chips were known.
        if !reopened && self.reader.current().no_attribution.is_none() {
            let _ = self.engine.ping().await;
            self.engine.request_pod_listing();
        }
    }

    pub(super) fn discard_opening(&mut self) {
        if let Some(probe) = self.opening.take() {
            self.kill(probe);
        }
        self.held_back.clear();
        self.inspection = JoinSet::new();
    }

    pub(super) async fn fail_opening(&mut self, why: String) {
        self.discard_opening();
        if self.open.serving.is_some() {
            debug!(why, "cannot open the driver afresh; keeping the open one");
            self.next_start = Instant::now() + self.reopen_backoff.next_delay();
        } else {
            self.report_unavailable(why).await;
        }
    }
}
