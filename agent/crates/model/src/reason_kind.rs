//! The names of the reasons. The doc comments are the text of `docs/reference/reasons.md`.

use crate::alarm::Source;
use crate::degradation::Degradation;

/// A reason's name in `status`, logs and metrics. Programs depend on it, so it never changes.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
#[cfg_attr(test, derive(strum::EnumMessage, strum::VariantArray))]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    /// - **Begins when:** The driver reports a fault code, by an event or in a poll. Or a 950's
    ///   [port to other chips](fabric.md#port-faults-950) is down.
    /// - **Impact:** That of the code's [level](faults.md#levels).
    /// - **Ends when:** The driver has stopped reporting the code, or the ports are up, for
    ///   `recovery-delay` (5 s).
    /// - **What to do:** Run `npu-agent explain CODE`. The [advice](fault-codes.md#what-to-do)
    ///   depends on the code.
    Fault,
    /// - **Begins when:** A [rule](policy.md#rules) raises a fault above its own level, because the
    ///   fault has lasted too long or come too often.
    /// - **Impact:** That of the rule's level. For a network code, the same as for
    ///   [`network`](#network).
    /// - **Ends when:** The rule's time has passed since the fault cleared. If the rule counts
    ///   faults, `npu-agent release CHIP` ends it too.
    /// - **What to do:** If the fault lasts, deal with it as for [`fault`](#fault). If it keeps
    ///   coming back, have the card or its link checked.
    Escalation,
    /// - **Begins when:** A [rule](policy.md#rules) raises a fault to `ManuallySeparateNPU`, or the
    ///   agent takes over a separation from the vendor's ConfigMap. The reason then stays even when
    ///   the fault has cleared.
    /// - **Impact:** `evict`, which makes the chip faulty. For a network code, the same as for
    ///   [`network`](#network). One that an operator adds with no fault behind it has `withhold`.
    /// - **Ends when:** The rule's release time has passed, if it has one, or
    ///   [an operator lifts it](faults.md#lifting-a-separation).
    /// - **What to do:** Have the card tested or replaced. Then run `npu-agent release CHIP`.
    Separation,
    /// - **Begins when:** An A3's [switch](fabric.md#switch-faults-a3) has a fault. Every chip of
    ///   the node gets the reason.
    /// - **Impact:** That of the fault's level, but at most `withhold` unless `switch-eviction` is
    ///   on.
    /// - **Ends when:** The switch has stopped reporting the fault for `recovery-delay`.
    /// - **What to do:** Check the port's cable. If the port has none, have the switch serviced.
    Switch,
    /// - **Begins when:** `host-health` is on, and the server's management controller (the
    ///   [BMC](host-health.md)) has an alarm. Every chip of the node gets the reason.
    /// - **Impact:** That of the alarm's level, but at most `withhold` unless `host-eviction` is
    ///   on.
    /// - **Ends when:** The BMC has stopped reporting the alarm for `recovery-delay`.
    /// - **What to do:** Read the alarm in the BMC, and repair the part that it names.
    Host,
    /// - **Begins when:** Two polls in a row give a major or critical alarm that no fault code
    ///   explains. In a chip's first poll, one is enough.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The driver has stopped reporting the alarm for `recovery-delay`.
    /// - **What to do:** Run `npu-agent doctor` and read `dmesg`. The chip may need a power cycle.
    Alarm,
    /// - **Begins when:** The driver's health call says that the chip is gone or not ready.
    /// - **Impact:** `withhold`, and `evict` once the call has said so twice in a row.
    /// - **Ends when:** The chip answers and is healthy again.
    /// - **What to do:** If it lasts, run `npu-agent reset CHIP`. With `hot-reset` on, the agent
    ///   [resets the chip](reset.md) itself.
    Lost,
    /// - **Begins when:** The driver
    ///   [does not list](driver.md#chips-that-the-library-does-not-list) a chip that it listed
    ///   before, or that has a device node.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The chip is back, or `npu-agent release CHIP` makes the agent forget it.
    /// - **What to do:** Wait if the node has just booted. Otherwise read `dmesg`, and check the
    ///   slot.
    Missing,
    /// - **Begins when:** The driver's health call has hung or failed for `answer-timeout` (10 s),
    ///   or for 60 s while [the whole driver is slow](driver.md#a-slow-driver).
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The chip answers and is healthy again.
    /// - **What to do:** Run `npu-agent doctor`, which names the call, and read `dmesg`. The chip
    ///   may need a power cycle.
    NoAnswer,
    /// - **Begins when:** A chip has just appeared, and has not answered a health call yet.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The chip answers.
    /// - **What to do:** Wait.
    Unchecked,
    /// - **Begins when:** The chip's hardware id cannot be read, so it may be
    ///   [a separated chip that has moved](faults.md#replaced-and-moved-chips) to this slot.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The id can be read, or you run `npu-agent release CHIP`.
    /// - **What to do:** Make sure that it is not the separated card, and then release it.
    Unidentified,
    /// - **Begins when:** An operator [pauses the node](../maintenance.md), with `npu-agent pause`
    ///   or the node's label `npu-agent.io/paused`. Every chip gets the reason.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** You run `npu-agent resume`, or remove the label. If both paused the node,
    ///   both are needed.
    /// - **What to do:** End the pause when the maintenance is done.
    Paused,
    /// - **Begins when:** An operator [cordons the chip](faults.md#cordons), with
    ///   `npu-agent cordon CHIP` or the node's annotation `npu-agent.io/cordon`.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** You run `npu-agent uncordon CHIP`, or take the chip out of the annotation,
    ///   whichever made the cordon.
    /// - **What to do:** Lift the cordon when it is no longer needed.
    Cordon,
    /// - **Begins when:** The chip or its network link is healthy again, and
    ///   [automatic return](faults.md#automatic-return) is off (`auto-stowing: false`).
    /// - **Impact:** `withhold`. For a link, the same as for [`network`](#network).
    /// - **Ends when:** You run `npu-agent release CHIP`, or delete the chip's id from the node's
    ///   [Recover label](mindcluster.md#what-operators-can-edit).
    /// - **What to do:** Release the chip once you trust it.
    Recovered,
    /// - **Begins when:** A pod or claim has had the chip since before the node's way of
    ///   [sharing chips](sharing.md) was changed.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** That pod ends. If the reason outlasts the pod, `npu-agent release CHIP`
    ///   ends it.
    /// - **What to do:** Wait for the pod to end, or delete it.
    OtherMode,
    /// - **Begins when:** The driver has not yet accepted the setting `share-count` or `single-die`
    ///   for this chip.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The driver accepts the setting.
    /// - **What to do:** Wait while the agent tries again. Run `npu-agent doctor` if it lasts.
    Unprepared,
    /// - **Begins when:** The chip may be split into [vNPUs](sharing.md) (virtual NPUs), and the
    ///   driver fails to list them.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The driver lists them.
    /// - **What to do:** Wait while the agent tries again. Run `npu-agent doctor` if it lasts.
    VnpusUnknown,
    /// - **Begins when:** The chip's reset group is being [reset](reset.md), or is
    ///   [being emptied](reset.md#a-busy-group) for a reset.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The reset is over or cancelled. For a group that is being emptied, also
    ///   when `reset-hold-timeout` has passed.
    /// - **What to do:** Wait. If the group is being emptied, you can move its pods to save time.
    Resetting,
    /// - **Begins when:** The chip was reset, and has not reported that its boot has finished.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The chip reports a finished boot, or you run `npu-agent release CHIP`.
    /// - **What to do:** Power-cycle the server. Replace the card if the fault comes back.
    Unbooted,
    /// - **Begins when:** `hot-reset` is on, and the chip needs a [reset](reset.md) but is not
    ///   getting one. The reason's text says why.
    /// - **Impact:** `report`. The fault that needs the reset has its own impact.
    /// - **Ends when:** A reset starts, or the chip no longer needs one.
    /// - **What to do:** Wait, or remove what blocks the reset. If resets have not helped,
    ///   power-cycle the server.
    Unrepaired,
    /// - **Begins when:** `acceptance-test` is set, and the chip
    ///   [waits for its test](acceptance.md). The reason's text says what it waits for.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The test starts, or `npu-agent release CHIP` skips it.
    /// - **What to do:** Wait for the test.
    Untested,
    /// - **Begins when:** The chip's [acceptance test](acceptance.md) starts.
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The test is over, or `npu-agent release CHIP` stops it.
    /// - **What to do:** Wait for the test.
    Testing,
    /// - **Begins when:** The chip fails its [acceptance test](acceptance.md).
    /// - **Impact:** `withhold`.
    /// - **Ends when:** The chip passes `npu-agent test CHIP`, or you run `npu-agent release CHIP`.
    /// - **What to do:** Read the test's output in `status`, and replace the card if it is at
    ///   fault.
    TestFailed,
    /// - **Begins when:** The driver reports a network fault code, or the driver's `hccn_tool` says
    ///   that the chip's link is down.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While its network is unhealthy, the chip is given out last.
    /// - **Ends when:** The fault has cleared, or the link has been up, for `recovery-delay`. A
    ///   long outage also gives an [`escalation`](#escalation), which lasts longer.
    /// - **What to do:** Check the link's cable, its optical modules and its other end.
    Network,
    /// - **Begins when:** The IPv4 address of the chip's network port differs from the one in
    ///   `/etc/hccn.conf`.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** The two addresses agree.
    /// - **What to do:** Correct the port's address, or the file.
    Address,
    /// - **Begins when:** A process on the chip has outlived its pod by `process-grace` (60 s). A
    ///   process that starts while a pod has the chip is taken to be that pod's.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** The process ends. The agent does not kill it.
    /// - **What to do:** Find the process on the host by the PID in `status`, and end it.
    LeftoverProcess,
    /// - **Begins when:** A process has used the chip for `process-grace` (60 s), and no pod was
    ///   given the chip.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** The process ends. The agent does not kill it.
    /// - **What to do:** Find the process on the host by the PID in `status`, and end it.
    StrayProcess,
    /// - **Begins when:** [Hang detection](policy.md#hang-detection) is on, and the job on the chip
    ///   makes no progress.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    /// - **Ends when:** The job makes progress or ends.
    /// - **What to do:** Restart the job if it is stuck. An idle inference server looks the same,
    ///   and needs nothing.
    Hang,
    /// - **Begins when:** The chip runs [below its rated clock](degradation.md#throttled) under
    ///   load for a minute.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** The chip has worked at full speed for 5 minutes, or you run
    ///   `npu-agent release CHIP`. The first two times in a row, 30 minutes of idleness end it too.
    /// - **What to do:** Check the cooling. Then check the power supplies, and any power cap in the
    ///   BMC.
    Throttled,
    /// - **Begins when:** The chip has [retired 16 pages of memory](degradation.md#memory-wear), or
    ///   its multi-bit errors cluster in one place.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** A reading is under the limits, as after the card is replaced. `release`
    ///   does not end it.
    /// - **What to do:** Watch whether the counts grow. Replace the card if `status` says that the
    ///   memory is worn out.
    MemoryWear,
    /// - **Begins when:** A fast link to another chip (HCCS)
    ///   [lacks lanes](degradation.md#link-degraded), or an HCCS or network link has many errors.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** The link has all its lanes and has had few errors for 11 minutes, or you
    ///   run `npu-agent release CHIP`.
    /// - **What to do:** For a network link, check the cable and the optical modules. For HCCS,
    ///   power-cycle the server, and replace the card if the reason comes back.
    LinkDegraded,
    /// - **Begins when:** A link [drops 5 times](degradation.md#link-flapping) in 15 minutes.
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** 15 minutes pass without a drop, or you run `npu-agent release CHIP`.
    /// - **What to do:** Check the link's cable, its optical modules and its other end.
    LinkFlapping,
    /// - **Begins when:** The chip's PCIe link is
    ///   [narrow, slow or has many errors](degradation.md#pcie-degraded).
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** The link has its full width and speed and has had few errors for 11
    ///   minutes, or you run `npu-agent release CHIP`.
    /// - **What to do:** With the server off, reseat the card and check its slot and riser.
    PcieDegraded,
    /// - **Begins when:** An optical module's [signal is out of range](degradation.md#optics).
    /// - **Impact:** `report`, or `withhold` [by policy](#reasons-that-policy-can-make-withhold).
    ///   While the chip is offered, it is given out last.
    /// - **Ends when:** Three readings are well inside the limits, or you run
    ///   `npu-agent release CHIP`.
    /// - **What to do:** Clean the ends of the fibre. Replace the optical module if the reason
    ///   lasts.
    Optics,
}

impl Kind {
    pub fn of_alarm(source: Source) -> Self {
        match source {
            Source::Switch => Self::Switch,
            Source::Host => Self::Host,
        }
    }

    pub fn of_degradation(sign: Degradation) -> Self {
        match sign {
            Degradation::Overheated | Degradation::PowerLimited | Degradation::Slowed => {
                Self::Throttled
            }
            Degradation::MemoryWorn | Degradation::MemoryWornOut => Self::MemoryWear,
            Degradation::FabricLink | Degradation::NetworkLink => Self::LinkDegraded,
            Degradation::LinkFlapping => Self::LinkFlapping,
            Degradation::Pcie => Self::PcieDegraded,
            Degradation::Optics => Self::Optics,
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::{EnumMessage, VariantArray};

    use super::*;

    const POINTS: [&str; 4] = ["Begins when", "Impact", "Ends when", "What to do"];

    #[test]
    fn the_reference_of_the_reasons_is_current() {
        let mut links = Vec::new();
        let mut sections = String::new();
        for kind in Kind::VARIANTS {
            let name: &str = kind.into();
            let text = kind.get_documentation().unwrap_or_default().trim_end();
            for point in POINTS {
                let is_there = text.contains(&format!("- **{point}:** "));
                assert!(is_there, "the doc comment of {kind:?} lacks \"{point}\"");
            }
            links.push(format!("[`{name}`](#{name})"));
            sections += &format!("\n### {name}\n\n{text}\n");
        }
        links.sort();
        let index = Vec::from_iter(links.chunks(3).map(|line| line.join(", "))).join(",\n");
        let text = format!("{index}.\n{sections}");
        npu_agent_reference::assert_current("reasons.md", "reasons", &text);
    }
}
