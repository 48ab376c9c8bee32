use crate::node::*;

/// Starts a server on which these chips are taken.
async fn partly_used(machine: &str, taken: &[u32]) -> Node {
    let node = Node::running(machine, &[]).await;
    let (resource, ids) = {
        let view = node.kubelet.view();
        let view = view.borrow();
        let resource = view.plugins.keys().next().unwrap().clone();
        (resource.clone(), view.allocatable(&resource))
    };
    node.kubelet.record(
        "earlier",
        &resource,
        ids.into_iter().filter(|id| taken.contains(&number(id))).collect(),
    );
    node
}

#[tokio::test]
async fn t1_modules_stay_whole_and_a_split_is_counted() {
    let node = partly_used("atlas-9000-a3", &[0, 7]).await;
    let splits = async || node.metrics().await.node("npu_agent_split_placements_total");
    assert_eq!(node.admit("a", 2).await, [2, 3]);
    assert_eq!(node.admit("b", 3).await, [1, 4, 5]);
    node.kubelet.remove("b");
    assert_eq!(node.admit("c", 2).await, [4, 5]);
    assert_eq!(splits().await, Some(0.0));

    assert_eq!(node.admit("d", 2).await, [1, 6], "as many as were asked for");
    assert_eq!(splits().await, Some(1.0));
    assert!(node.log().contains("split across wiring groups chips=\"Ascend910-1,Ascend910-6\""));
}

#[tokio::test]
async fn t2_the_smallest_domain_that_fits_is_filled() {
    let box16 = "atlas-200t-a2-box16";
    let cases: [(&str, &[u32], usize, &[u32]); 9] = [
        ("atlas-800-9000", &[4, 5], 2, &[6, 7]),
        ("atlas-800-9000", &[0], 4, &[4, 5, 6, 7]),
        (box16, &[8, 9, 10], 4, &[11, 12, 13, 14]),
        (box16, &[1, 10], 10, &[0, 3, 4, 5, 6, 8, 11, 12, 13, 14]),
        ("atlas-350", &[5], 3, &[4, 6, 7]),
        ("atlas-300i-duo", &[4], 1, &[5]),
        ("atlas-300i-duo", &[0], 2, &[2, 3]),
        ("atlas-300i", &[0, 1, 4], 1, &[5]),
        ("atlas-800i-a2", &[1], 3, &[0, 2, 3]),
    ];
    for (machine, taken, size, expected) in cases {
        let node = partly_used(machine, taken).await;
        assert_eq!(node.admit("job", size).await, expected, "{machine} with {taken:?} taken");
    }
}
