//! Which drivers the settings ask for, how their chips are given out, and which choices conflict.

use anyhow::{Result, bail};
use npu_agent_model::{
    BackendKind, ContainerRecovery, EvictPods, Mode, Program, ResetWhenBusy, SOFT_SHARES,
};
use npu_agent_probe::BackendChoice;

use super::settings::Settings;
use super::values::Inject;

impl Settings {
    /// The drivers that are asked for, in order. There is always one.
    pub fn drivers(&self) -> Vec<BackendKind> {
        match self.backend {
            BackendChoice::Pci => vec![BackendKind::Pci],
            BackendChoice::Ascend => vec![BackendKind::Ascend],
            BackendChoice::Auto | BackendChoice::Mock if self.pci.is_empty() => {
                vec![BackendKind::Ascend]
            }
            BackendChoice::Auto | BackendChoice::Mock => {
                vec![BackendKind::Ascend, BackendKind::Pci]
            }
        }
    }

    /// Whether chips are offered to a kubelet.
    pub fn registers(&self) -> bool {
        self.kubelet && self.program != Program::Exporter
    }

    pub fn mode(&self) -> Mode {
        if !self.registers() {
            Mode::Observed
        } else if self.dra {
            Mode::Claims { partitions: self.dynamic_vnpu }
        } else if self.dynamic_vnpu {
            Mode::Cores
        } else if self.soft_share_dir.is_some() {
            Mode::SoftShares
        } else if self.share_count.0 > 1 {
            Mode::Shares(self.share_count.0)
        } else {
            Mode::Chips
        }
    }

    /// Whether Ascend Docker Runtime is asked to set containers up.
    pub fn injects_through_runtime(&self) -> bool {
        match self.inject {
            Inject::Auto => !self.mixed_insert && npu_hal::ascend::runtime_detected(),
            Inject::Devices | Inject::Cdi => false,
            Inject::Runtime => true,
        }
    }

    pub(super) fn check_modes(&self) -> Result<()> {
        // Each is a name for messages, and whether it is on.
        let shares = ("share-count above 1", self.share_count.0 > 1);
        let soft = ("soft-share-dir", self.soft_share_dir.is_some());
        let dra = ("dra", self.dra);
        let volcano = ("volcano", self.volcano);
        let dynamic = ("dynamic-vnpu", self.dynamic_vnpu);
        let mixed = ("mixed-insert", self.mixed_insert);
        let runtime = ("inject=runtime", self.inject == Inject::Runtime);
        let devices = ("inject=devices", self.inject == Inject::Devices);
        let holds = ("reset-when-busy", self.reset_when_busy != ResetWhenBusy::Wait);
        let empties = ("reset-when-busy=evict", self.reset_when_busy == ResetWhenBusy::Evict);
        let conflicts = [
            (dra, volcano, "each chooses a pod's chips"),
            (dra, soft, "only the device plugin shares a chip"),
            (dra, shares, "only the device plugin shares a chip"),
            (dra, mixed, "a claim selects a card by its attributes"),
            (dra, runtime, "a claim gets its chips through CDI"),
            (dra, devices, "a claim gets its chips through CDI"),
            (dynamic, soft, "a chip is either split or shared"),
            (dynamic, shares, "a chip is either split or shared"),
            (mixed, dynamic, "npu-core replaces every other resource"),
            (mixed, volcano, "Volcano knows one kind of card on a node"),
            (mixed, shares, "its cards are offered whole"),
            (mixed, runtime, "one variable cannot name the chips of two resources"),
        ];
        for ((one, one_on), (other, other_on), why) in conflicts {
            if one_on && other_on {
                bail!("{one} conflicts with {other}: {why}");
            }
        }
        let absolute = self.soft_share_dir.as_ref().is_some_and(|path| path.is_absolute());
        let test = ("acceptance-test", self.acceptance_test.is_some());
        let test_is_absolute = self.acceptance_test.as_ref().is_some_and(|path| path.is_absolute());
        let recovers = ("container-recovery", self.container_recovery != ContainerRecovery::Never);
        let needs = [
            (recovers, !self.kubelet, "kubelet off; under Kubernetes, use evict-pods"),
            (dra, self.kubelet, "kubelet on"),
            (dra, self.node_name.is_some(), "the node's name in node-name or NODE_NAME"),
            (dynamic, self.volcano || self.dra, "volcano or dra, to say which vNPU a pod gets"),
            (holds, self.kubelet, "kubelet on; without Kubernetes, use container-recovery"),
            (holds, self.node_name.is_some(), "the node's name in node-name or NODE_NAME"),
            (empties, self.evict_pods != EvictPods::Off, "evict-pods, as true or dry-run"),
            (soft, self.share_count.0 == SOFT_SHARES, "share-count=100"),
            (soft, self.volcano, "volcano, to give each pod its quota"),
            (soft, absolute, "an absolute path"),
            (test, test_is_absolute, "an absolute path"),
            (
                shares,
                !self.volcano || self.soft_share_dir.is_some(),
                "soft-share-dir, or volcano off: it places no shares",
            ),
        ];
        for ((mode, on), met, requirement) in needs {
            if on && !met {
                bail!("{mode} needs {requirement}");
            }
        }
        Ok(())
    }
}
