use std::sync::Arc;

use npu_hal::{Device, ResetPlan};

use super::*;
use crate::{
    ChipView, ContainerRef, EvictPods, Eviction, EvictionState, EvictionView, EvictionViews, Hold,
    Moment, Policy, Recovery, Spared, Timestamp,
};

const NEEDS_RESET: u64 = 0x80E1_8000;
const ROWS_USED_UP: u64 = 0x80E1_8402;

fn reason(cause: Cause, impact: Impact) -> Reason {
    Reason { cause, impact, since: Timestamp::default(), end_condition: EndCondition::Clears }
}

fn fault(code: u64) -> Reason {
    let (code, policy) = (FaultCode(code), Policy::default());
    let level = policy.level(code).unwrap();
    reason(Cause::Fault { code, level, meaning: String::new() }, policy.impact(code, level))
}

fn chip(reasons: Vec<Reason>) -> ChipView {
    let mut device = Device::default();
    device.reset = Some(ResetPlan { group: 0, channels: Vec::new() });
    ChipView { device: Arc::new(device), reasons, ..ChipView::default() }
}

/// The remedy for the chip's first reason, with `hot-reset` on.
fn remedy(chip: &ChipView, evictions: &EvictionViews, evict_pods: EvictPods) -> Remedy {
    let policy = Policy { hot_reset: true, ..Policy::default() };
    let recovery = Recovery { evict_pods, ..Recovery::default() };
    advise(&chip.reasons[0], Situation::of(chip, evictions, &policy, &recovery)).remedy
}

#[test]
fn a_code_is_sent_to_its_cause() {
    for (code, expected) in [
        (0x80A1_8006, Remedy::None),
        (NEEDS_RESET, Remedy::Reset),
        (ROWS_USED_UP, Remedy::ReplaceCard),
        (0x80E0_020B, Remedy::CheckCooling),
        (0x8F18_0220, Remedy::CheckCooling),
        (0x8107_8603, Remedy::CheckCable),
        (0x8F18_0400, Remedy::PowerCycle),
        (JOB_HUNG.0, Remedy::RestartJob),
        (CommonFault::FatalBusError.code().0, Remedy::CheckSlot),
    ] {
        assert_eq!(advise(&fault(code), Situation::default()).remedy, expected, "{code:X}");
    }
}

#[test]
fn nobody_is_told_to_do_nothing_about_a_code_that_takes_a_chip_away() {
    for row in fault_table::rows() {
        let reason = fault(row.code.0);
        let remedy = advise(&reason, Situation::default()).remedy;
        let is_passive = matches!(remedy, Remedy::None | Remedy::Wait);
        assert!(reason.impact == Impact::Report || !is_passive, "{}", row.code);
    }
}

#[test]
fn a_fault_that_is_over_needs_no_repair() {
    let over = EndCondition::Settles(Moment::default());
    let reason = Reason { end_condition: over, ..fault(NEEDS_RESET) };
    assert_eq!(advise(&reason, Situation::default()).remedy, Remedy::Wait);
}

#[test]
fn a_reset_is_left_to_the_agent_only_if_the_agent_will_make_it() {
    let unrepaired = |needs_help| Cause::Unrepaired { why: String::new(), needs_help };
    let no_evictions = EvictionViews::default();
    for (other, expected) in [
        (fault(0x80A1_8006), Remedy::Wait),
        (reason(unrepaired(false), Impact::Report), Remedy::Wait),
        (reason(unrepaired(true), Impact::Report), Remedy::PowerCycle),
        (reason(Cause::Cordon { note: None }, Impact::Withhold), Remedy::Reset),
        (fault(ROWS_USED_UP), Remedy::Investigate),
    ] {
        let chip = chip(vec![fault(NEEDS_RESET), other.clone()]);
        assert_eq!(remedy(&chip, &no_evictions, EvictPods::Off), expected, "{other:?}");
    }
    let unknown_board = ChipView { device: Arc::default(), ..chip(vec![fault(NEEDS_RESET)]) };
    assert_eq!(remedy(&unknown_board, &no_evictions, EvictPods::Off), Remedy::PowerCycle);
}

#[test]
fn a_job_is_left_to_the_agent_only_if_the_agent_will_evict_it() {
    let holder =
        ContainerRef { namespace: "default".into(), pod: "job".into(), container: "main".into() };
    let chip = ChipView { holders: [holder.clone()].into(), ..chip(vec![fault(NEEDS_RESET)]) };
    let eviction = Eviction {
        pod: holder.pod_name(),
        uid: String::new(),
        chip: chip.device.id.clone(),
        code: String::new(),
        meaning: String::new(),
        for_reset: false,
        leaves: Vec::new(),
    };
    for (mode, state, expected) in [
        (EvictPods::On, EvictionState::Checking, Remedy::Wait),
        (EvictPods::DryRun, EvictionState::Checking, Remedy::RestartJob),
        (EvictPods::On, EvictionState::Held(Hold::Spared(Spared::OptedOut)), Remedy::RestartJob),
    ] {
        let view = EvictionView { eviction: eviction.clone(), state, since: Timestamp::default() };
        let evictions = EvictionViews { pending: vec![view], ..EvictionViews::default() };
        assert_eq!(remedy(&chip, &evictions, mode), expected, "{evictions:?}");
    }
}

#[test]
fn a_separation_for_a_flapping_link_does_not_blame_the_card() {
    let separated = |code| {
        let (code, level) = (FaultCode(code), Level::ManuallySeparate);
        let cause = Cause::Escalation { code, level, rule: Rule::Frequency, why: String::new() };
        advise(&reason(cause, Impact::Evict), Situation::default())
    };
    assert_eq!(separated(NEEDS_RESET).remedy, Remedy::ReplaceCard);
    assert_eq!(separated(0x8107_8603).remedy, Remedy::CheckCable);
    assert!(separated(0x8107_8603).text.ends_with("`npu-agent release`"));
}
