//! Which of the free chips a container should get, given how they are wired.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::ChipView;
use npu_hal::{Device, DeviceId, Packing};

/// Chips with no wiring form one group, so they are taken in order.
fn group(device: &Device) -> Option<u32> {
    device.wiring.map(|wiring| wiring.group)
}

fn by_group<'a>(
    devices: impl IntoIterator<Item = &'a Device>,
) -> BTreeMap<Option<u32>, Vec<&'a Device>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for device in devices {
        groups.entry(group(device)).or_default().push(device);
    }
    groups
}

/// Picks `size` chips, or as many as there are: all of `required`, and the rest from `free`.
fn choose<'a>(free: &[&'a Device], required: &[&'a Device], size: usize) -> Vec<&'a Device> {
    let mut free: Vec<_> = free
        .iter()
        .copied()
        .filter(|candidate| !required.iter().any(|other| other.id == candidate.id))
        .collect();
    free.sort_by_key(|device| device.physical);
    let mut chosen =
        mirrored(&free, required, size).unwrap_or_else(|| packed(free, required, size));
    chosen.sort_by_key(|device| device.physical);
    chosen
}

/// Picks among the fit ones of `free`, sparing those that are a second choice.
pub fn choose_fit(free: &[&ChipView], required: &[&ChipView], size: usize) -> Vec<DeviceId> {
    let fit = |second_choice| {
        Vec::from_iter(
            free.iter()
                .filter(|chip| chip.offered() && chip.second_choice() == second_choice)
                .map(|chip| &*chip.device),
        )
    };
    let required: Vec<_> = required.iter().map(|chip| &*chip.device).collect();
    choose_sparing(&fit(false), &fit(true), &required, size)
        .into_iter()
        .map(|candidate| candidate.id.clone())
        .collect()
}

/// The most chips of `free` that can reach each other.
pub fn largest_connected<'a>(free: impl IntoIterator<Item = &'a Device>) -> usize {
    let mut domains = BTreeMap::<_, usize>::new();
    for device in free {
        *domains.entry(device.wiring.map(|wiring| wiring.domain).ok_or(&device.id)).or_default() +=
            1;
    }
    domains.into_values().max().unwrap_or(0)
}

/// As [`choose`], but takes from `second_choice` only what `good` cannot give without a split.
fn choose_sparing<'a>(
    good: &[&'a Device],
    second_choice: &[&'a Device],
    required: &[&'a Device],
    size: usize,
) -> Vec<&'a Device> {
    let all = [good, second_choice].concat();
    let spared = choose(good, required, size);
    let best = choose(&all, required, size);
    let spans = |chosen: &[&'a Device]| by_group(chosen.iter().copied()).len();
    if spared.len() == best.len() && spans(&spared) <= spans(&best) {
        return spared;
    }
    // Stay in the groups of the best choice, and take their good chips first.
    let near = |devices: &[&'a Device]| -> Vec<_> {
        devices
            .iter()
            .copied()
            .filter(|candidate| best.iter().any(|other| group(other) == group(candidate)))
            .collect()
    };
    let mixed = choose(&near(second_choice), &choose(&near(good), required, size), size);
    if spans(&best) == 1 { mixed } else { best }
}

/// Uses the fewest groups, and leaves the large ones whole.
fn packed<'a>(free: Vec<&'a Device>, required: &[&'a Device], size: usize) -> Vec<&'a Device> {
    let mut chosen = required.to_vec();
    let mut groups: Vec<_> = by_group(free).into_values().collect();
    while let need @ 1.. = size.saturating_sub(chosen.len()) {
        let rank = |members: &[&Device]| {
            let untouched = !chosen.iter().any(|candidate| group(candidate) == group(members[0]));
            let left = members.len().checked_sub(need);
            let keeps_pairs = match members[0].wiring.map(|wiring| wiring.packing) {
                Some(Packing::KeepPairs) => need <= 2,
                Some(Packing::SinglesKeepPairs) => need == 1,
                _ => false,
            };
            let breaks_pair = keeps_pairs && left.is_some_and(|left| left % 2 == 1);
            (
                untouched,
                left.is_none(),
                breaks_pair,
                left,
                Reverse(members.len()),
                members[0].physical,
            )
        };
        let Some(best) = (0..groups.len()).min_by_key(|at| rank(&groups[*at])) else { break };
        chosen.extend(groups.swap_remove(best).into_iter().take(need));
    }
    chosen
}

/// Equal halves at the same positions of two groups, for a job that neither can hold.
fn mirrored<'a>(
    free: &[&'a Device],
    required: &[&'a Device],
    size: usize,
) -> Option<Vec<&'a Device>> {
    let all = || required.iter().chain(free).copied();
    if size % 2 == 1 || by_group(all()).values().any(|members| members.len() >= size) {
        return None;
    }
    let mut by_position = BTreeMap::<_, Vec<_>>::new();
    for device in all() {
        let wiring = device.wiring.filter(|wiring| wiring.packing == Packing::Mirrored)?;
        by_position.entry(wiring.position).or_default().push(device);
    }
    let is_required = |device: &&Device| required.iter().any(|candidate| candidate.id == device.id);
    let mut pairs: Vec<_> = by_position.into_values().filter(|pair| pair.len() == 2).collect();
    pairs.sort_by_key(|pair| !pair.iter().any(is_required));
    let chosen: Vec<_> = pairs.into_iter().flatten().take(size).collect();
    let complete = chosen.iter().copied().filter(is_required).count() == required.len();
    (complete && chosen.len() == size).then_some(chosen)
}

/// Whether `chosen` spans more groups than it would have to on an empty server.
pub fn is_split<'a>(chosen: &[&Device], server: impl IntoIterator<Item = &'a Device>) -> bool {
    let largest = by_group(server).values().map(Vec::len).max().unwrap_or(1);
    let spanned: BTreeSet<_> = chosen.iter().map(|device| group(device)).collect();
    spanned.len() > chosen.len().div_ceil(largest)
}

#[cfg(test)]
mod tests {
    use npu_hal::{PhysicalId, Wiring};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn server(chips: u32, size: u32, packing: Packing) -> Vec<Device> {
        let wired = |number| {
            let mut device = Device::default();
            device.id = DeviceId(format!("chip-{number}"));
            device.physical = PhysicalId(number);
            device.wiring =
                Some(Wiring { group: number / size, domain: 0, position: number % size, packing });
            device
        };
        (0..chips).map(wired).collect()
    }

    fn pick(server: &[Device], free: &[u32], required: &[u32], size: usize) -> Vec<u32> {
        let devices = |ids: &[u32]| ids.iter().map(|id| &server[*id as usize]).collect::<Vec<_>>();
        choose(&devices(free), &devices(required), size)
            .iter()
            .map(|candidate| candidate.physical.0)
            .collect()
    }

    #[test]
    fn a_ring_is_chosen_so_that_pairs_stay_free() {
        let rings = server(8, 4, Packing::KeepPairs);
        assert_eq!(pick(&rings, &[0, 1, 2, 7], &[], 1), [7], "1 before 3");
        assert_eq!(pick(&rings, &[0, 1, 5, 6, 7], &[], 1), [5], "3 before 2");
        assert_eq!(pick(&rings, &[0, 1, 2, 3, 6, 7], &[], 1), [6], "2 before 4");
        assert_eq!(pick(&rings, &[0, 1, 2, 3, 6, 7], &[], 2), [6, 7], "2 before 4");
        assert_eq!(pick(&rings, &[1, 2, 3, 4, 5, 6, 7], &[], 2), [4, 5], "4 before 3");
    }

    #[test]
    fn a_310_card_keeps_pairs_only_for_single_chips() {
        let cards = server(8, 4, Packing::SinglesKeepPairs);
        assert_eq!(pick(&cards, &[0, 1, 5, 6, 7], &[], 1), [5]);
        assert_eq!(pick(&cards, &[0, 1, 2, 3, 5, 6, 7], &[], 2), [5, 6]);
    }

    #[test]
    fn required_chips_draw_the_rest_to_their_groups() {
        let all: Vec<_> = (0..16).collect();
        assert_eq!(pick(&server(16, 2, Packing::Tightest), &all, &[9], 4), [0, 1, 8, 9]);
        let halves = pick(&server(16, 8, Packing::Mirrored), &all, &[15], 10);
        assert_eq!(halves, [0, 1, 2, 3, 7, 8, 9, 10, 11, 15]);
    }

    fn packings() -> impl Strategy<Value = Packing> {
        use Packing::*;
        prop::sample::select(vec![Tightest, KeepPairs, SinglesKeepPairs, Mirrored])
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 512,
            rng_seed: RngSeed::Fixed(910),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_choice_has_the_size_asked_for_and_spans_the_fewest_groups(
            packing in packings(),
            group_size in prop::sample::select(vec![2u32, 4, 8]),
            free in prop::sample::subsequence((0..16).collect::<Vec<u32>>(), 0..=16).prop_shuffle(),
            required in 0usize..3,
            size in 0usize..18,
        ) {
            let required = &free[..required.min(size).min(free.len())];
            let chosen = pick(&server(16, group_size, packing), &free, required, size);

            prop_assert_eq!(chosen.len(), size.min(free.len()));
            prop_assert!(chosen.is_sorted_by(|a, b| a < b));
            prop_assert!(chosen.iter().all(|id| free.contains(id)));
            prop_assert!(required.iter().all(|id| chosen.contains(id)));
            if required.is_empty() {
                let groups = |ids: &[u32]| ids.iter().map(|id| id / group_size).collect::<BTreeSet<_>>();
                let room = |mask: u32| free.iter().filter(|id| mask >> (*id / group_size) & 1 == 1).count();
                let fewest = (0..256u32).filter(|mask| room(*mask) >= chosen.len()).map(u32::count_ones).min();
                prop_assert_eq!(Some(groups(&chosen).len() as u32), fewest);
            }
        }
    }
}
