//! The ways of sharing chips that other settings, or the hardware, rule out.

use anyhow::{Result, bail};

use super::{Inject, Settings};

/// Soft sharing offers one id for each percent of a chip.
const SOFT_SHARES: u32 = 100;

impl Settings {
    pub(super) fn check_modes(&self) -> Result<()> {
        let shares = ("share-count above 1", self.share_count.0 > 1);
        let soft = ("soft-share-dir", self.soft_share_dir.is_some());
        let dra = ("dra", self.dra);
        let volcano = ("volcano", self.volcano);
        let dynamic = ("dynamic-vnpu", self.dynamic_vnpu);
        let mixed = ("mixed-insert", self.mixed_insert);
        let runtime = ("inject=runtime", self.inject == Inject::Runtime);
        let devices = ("inject=devices", self.inject == Inject::Devices);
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
        let absolute = self.soft_share_dir.as_ref().is_some_and(|it| it.is_absolute());
        let needs = [
            (dra, self.kubelet, "kubelet on"),
            (dra, self.node_name.is_some(), "the node's name in node-name or NODE_NAME"),
            (dynamic, self.volcano || self.dra, "volcano or dra, to say which vNPU a pod gets"),
            (soft, self.share_count.0 == SOFT_SHARES, "share-count=100"),
            (soft, self.volcano, "volcano, to give each pod its quota"),
            (soft, absolute, "an absolute path"),
            (
                shares,
                !self.volcano || soft.1,
                "soft-share-dir, or volcano off: it places no shares",
            ),
        ];
        match needs.iter().find(|((_, on), met, _)| *on && !met) {
            Some(((mode, _), _, what)) => bail!("{mode} needs {what}"),
            None => Ok(()),
        }
    }
}
