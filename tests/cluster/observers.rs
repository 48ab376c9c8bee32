//! Checks that only look at a serving node, and so can share one lab.

use crate::node::{Node, SERVER};
use crate::{doctor, maintenance, monitoring};

#[test]
fn doctor_and_prometheus_see_the_node_as_it_is() {
    let node = Node::serving(SERVER, "");
    doctor::passes_in_the_pod(&node);
    doctor::cap_sys_admin_is_not_enough_for_the_driver(&node);
    // Pages are read once a minute, and at once when the driver is opened, as it is after this pause.
    node.mock("retire-pages 5 20");
    maintenance::the_label_closes_the_driver_across_a_restart(&node);

    // These two first break something to look at, so checks of a sound node go above them.
    monitoring::the_alerts_and_the_dashboard_work_on_a_real_prometheus(&node);
    doctor::finds_a_lost_rule_and_a_full_disk(&node);
}
