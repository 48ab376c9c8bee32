use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use npu_agent_model::{PermitRefusal, SlotSet};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::census::Census;
use super::slots::{Claim, GRANT, SLOT_DURATION, Slots, WINDOW};

const TOO_MANY: Census = Census { affected: 5, total: 20 };

/// The Leases in the API server.
struct Server {
    leases: Vec<Lease>,
    limit: u32,
}

impl Server {
    fn new(limit: u32) -> Self {
        let lease = |name| {
            let mut lease = Lease::default();
            lease.metadata.name = Some(name);
            lease.metadata.resource_version = Some("0".to_owned());
            lease
        };
        Self { leases: SlotSet::default().names(limit).into_iter().map(lease).collect(), limit }
    }

    fn read(&self, second: u64) -> Slots {
        let now = Timestamp::from_second(1_000_000 + second.cast_signed()).unwrap();
        Slots::new(self.leases.clone(), &SlotSet::default(), self.limit, now)
    }

    /// Returns `false` on a conflict.
    fn write(&mut self, mut lease: Lease) -> bool {
        let stored = self.leases.iter_mut().find(|stored| stored.name_any() == lease.name_any());
        let stored = stored.unwrap();
        if stored.resource_version() != lease.resource_version() {
            return false;
        }
        lease.metadata.resource_version.as_mut().unwrap().push('+');
        *stored = lease;
        true
    }

    fn take(&mut self, node: &str, second: u64) -> Option<Claim> {
        let (claim, lease) = self.read(second).choices(node).into_iter().next()?;
        self.write(lease).then_some(claim)
    }

    fn give_back(&mut self, claim: &Claim, node: &str, second: u64, count: Option<Census>) {
        if let Some(lease) = self.read(second).given_back(claim, node, count) {
            assert!(self.write(lease));
        }
    }
}

#[test]
fn too_many_is_over_a_fifth_and_more_than_three() {
    let is_too_many = |affected, total| Census { affected, total }.is_too_many();
    assert!(!is_too_many(3, 3));
    assert!(is_too_many(4, 19));
    assert!(!is_too_many(4, 20));
    assert!(is_too_many(5, 20));
    assert!(!is_too_many(1000, 5000));
    assert!(is_too_many(1001, 5000));
    assert_eq!(Census::with_own_node(4, 19), TOO_MANY);
}

#[test]
fn a_dead_holders_slot_expires() {
    let mut server = Server::new(1);
    server.take("dead", 0).unwrap();
    assert_eq!(server.take("other", SLOT_DURATION.as_secs() - 1), None);
    let refusal = server.read(1).refusal(&SlotSet::default());
    assert!(matches!(refusal, PermitRefusal::Limit(why) if why.ends_with("by dead")));
    assert!(server.take("other", SLOT_DURATION.as_secs()).is_some());
}

#[test]
fn an_unused_slot_is_free_at_once() {
    let mut server = Server::new(1);
    let claim = server.take("blocked", 0).unwrap();
    server.give_back(&claim, "blocked", 1, None);
    assert!(server.take("other", 1).is_some());
    assert_eq!(server.read(2).given_back(&claim, "blocked", None), None);
}

#[test]
fn a_restarted_agent_finds_its_slot_and_does_not_free_it() {
    let mut server = Server::new(2);
    let first = server.take("node", 0).unwrap();
    server.take("other", 100).unwrap();
    let again = server.take("node", 200).unwrap();
    assert_eq!(again.slot, first.slot);
    server.give_back(&again, "node", 201, None);
    assert_eq!(server.take("third", SLOT_DURATION.as_secs() - 1), None);
    assert_eq!(server.take("third", SLOT_DURATION.as_secs()).unwrap().slot, first.slot);
}

#[test]
fn a_slot_is_not_renewed_for_ever() {
    let mut server = Server::new(1);
    let last = (0..1000).take_while(|second| server.take("node", *second).is_some()).last();
    assert_eq!(last, Some(WINDOW.as_secs() - 1));
}

#[test]
fn a_count_of_too_many_nodes_is_shared_while_it_is_recent() {
    let mut server = Server::new(3);
    let claim = server.take("node", 100).unwrap();
    server.give_back(&claim, "node", 100, Some(TOO_MANY));
    let shared =
        |server: &Server, second| server.read(second).recent_count(Duration::from_secs(15));
    assert_eq!(shared(&server, 115), Some(TOO_MANY));
    assert_eq!(shared(&server, 116), None);
    assert_eq!(shared(&server, 0), None);
    server.take("other", 116).unwrap();
    assert_eq!(shared(&server, 116), None);
}

#[test]
fn only_the_leases_within_the_limit_are_slots() {
    let mut server = Server { limit: 1, ..Server::new(3) };
    server.take("node", 0).unwrap();
    assert_eq!(server.take("other", 0), None);
    let refusal = Server::new(0).read(0).refusal(&SlotSet::default());
    assert!(matches!(refusal, PermitRefusal::Unknown(_)));
}

/// Nodes read stale Leases from servers whose clocks differ, and act late, give up or crash.
#[test]
fn no_five_minutes_see_more_beginnings_than_the_limit() {
    let longest_delay = GRANT.as_secs() + 10;
    let step = (0..8usize, 0..4u8, 0..40u64, 0..30u64, 0..=longest_delay);
    let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let config = Config { cases: 200, failure_persistence: None, ..Config::default() };
    let inputs = (1..4u32, prop::collection::vec(step, 200));
    let outcome = TestRunner::new_with_rng(config, rng).run(&inputs, |(limit, steps)| {
        let mut server = Server::new(limit);
        let mut reads: [Option<(Slots, u64)>; 8] = Default::default();
        let (mut now, mut beginnings) = (0, Vec::new());
        for (node, action, wait, skew, delay) in steps {
            now += wait;
            let name = node.to_string();
            let Some((slots, read_at)) = reads[node].take() else {
                reads[node] = Some((server.read(now + skew), now));
                continue;
            };
            let Some((claim, lease)) = slots.choices(&name).pop() else { continue };
            if !server.write(lease) {
                continue;
            }
            match action {
                0 => server.give_back(&claim, &name, now + skew, None),
                1 => {}
                _ if read_at + delay >= now => beginnings.push((read_at + delay, node)),
                _ => {}
            }
        }
        for (start, _) in &beginnings {
            let window = *start..start + WINDOW.as_secs();
            let within = beginnings.iter().filter(|(at, _)| window.contains(at));
            let nodes: std::collections::BTreeSet<_> = within.map(|(_, node)| node).collect();
            prop_assert!(nodes.len() <= limit as usize, "{beginnings:?}");
        }
        Ok(())
    });
    outcome.unwrap();
}
