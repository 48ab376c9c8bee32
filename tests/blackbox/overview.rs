//! The page at `/`.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::browser::{Browser, PHONE_WIDTH};
use crate::node::{ASCEND910, Node, SERVER, eventually, machine_file, signal};

const HOSTILE: &str = r#""><img src=x onerror="document.body.remove()">"#;

async fn page_with(node: &Node, words: &str) -> String {
    eventually(words, async || {
        let (status, page) = node.get("/").await;
        assert_eq!(status, 200, "{page}");
        page.contains(words).then_some(page)
    })
    .await
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).expect(start).1.split_once(end).expect(end).0
}

fn card(page: &str, chip: u32) -> &str {
    between(page, &format!(r#"id="Ascend910-{chip}""#), "</article>")
}

/// One line per group: its heading, then each chip's name from after the first hyphen.
fn groups(page: &str) -> Vec<String> {
    let describe = |group: &str| {
        let names = group.split("<h3>").skip(1).map(|heading| between(heading, "-", "</h3>"));
        format!("{}: {}", between(group, "<h2>", "</h2>"), names.collect::<Vec<_>>().join(" "))
    };
    page.split(r#"<section class="group""#).skip(1).map(describe).collect()
}

#[tokio::test]
async fn chips_are_drawn_in_their_wiring_groups() {
    for (machine, expected) in [
        ("atlas-800-9000", &["Interconnect group 0: 0 1 2 3", "Interconnect group 1: 4 5 6 7"][..]),
        ("atlas-300i-pro", &["No known interconnect: 0 2 3 5"]),
    ] {
        let node = Node::running(machine, &[]).await;
        assert_eq!(groups(&page_with(&node, "chips offered").await), expected);
    }
}

#[tokio::test]
async fn a_verdict_is_named_and_explained() {
    let node = Node::running(SERVER, &[]).await;
    node.kubelet.record("train", ASCEND910, vec!["Ascend910-6".into()]);
    node.mock("raise 6 80E01801").await;
    node.succeed("cordon Ascend910-2").await;
    node.unhealthy(&[2, 6]).await;
    page_with(&node, " °C").await;
    let page = page_with(&node, "Kubelet will not evict default/train").await;

    assert!(page.contains("<h1>6 of 8 chips offered</h1>"), "{page}");
    for (chip, tone, word) in
        [(0, "good", "healthy"), (2, "held", "cordoned"), (6, "bad", "faulty")]
    {
        let card = card(&page, chip);
        assert_eq!(between(card, "data-tone=\"", "\""), tone);
        assert!(card.contains(&format!(">{word}<")), "{card}");
        assert_eq!(card.contains("default/train"), chip == 6, "{card}");
    }
    for reading in ["%<", " / 64 GiB<", " °C<", " W<"] {
        assert!(card(&page, 0).contains(reading), "no {reading} in {page}");
    }
    assert!(between(&page, "<nav>", "</nav>").contains("Ascend910-6 faulty"), "{page}");
    assert!(page.contains("<code>npu-agent uncordon</code>"), "{page}");
    let why = between(&page, r#"id="why-Ascend910-6""#, "</section>");
    for words in ["80E01801", "uncorrectable ECC", " ago", "ends when the driver clears it"] {
        assert!(why.contains(words), "no {words} in {why}");
    }
}

#[tokio::test]
async fn the_timeline_outlasts_a_fault_and_keeps_notes_and_die_ids_to_itself() {
    let mut node = Node::running(SERVER, &[]).await;
    page_with(&node, "Nothing has happened").await;
    node.kubelet.record("train", ASCEND910, vec!["Ascend910-6".into()]);
    node.kubelet.record("bystander", ASCEND910, vec!["Ascend910-1".into()]);
    page_with(&node, "default/train").await;
    node.blip(6, "80E01801").await;
    node.succeed("cordon 2 --note private").await;
    node.succeed("uncordon 2").await;
    let report: Value = serde_json::from_str(&node.succeed("report 4 --json").await).unwrap();
    node.stop(Signal::SIGTERM).await;
    node.mock("replace 4").await;
    node.start(&[]);

    let page = page_with(&node, "Ascend910-4 (left)").await;
    let timeline = between(&page, r#"id="timeline""#, "</section>");
    for words in ["Ascend910-6: 1 faulty", "fault 80E01801", "pod default/train", "uncordoned"] {
        assert!(timeline.contains(words), "no {words} in {timeline}");
    }
    assert!(!timeline.contains("bystander"), "{timeline}");
    for secret in ["private", report["chip"]["die_id"].as_str().unwrap()] {
        assert!(!page.contains(secret), "{secret} in {page}");
    }
    assert!(card(&page, 6).contains("one more 80E01801 separates it"), "{page}");
}

#[tokio::test]
async fn a_node_without_chips_says_why() {
    let mut node = Node::new(SERVER);
    node.mock("fail --call init").await;
    node.start(&[]);
    let page = page_with(&node, "The agent is not ready").await;
    assert!(page.contains("<h1>No chips are known</h1>"), "{page}");
    assert!(groups(&page).is_empty(), "{page}");
    page_with(&node, "-8005").await;
}

#[tokio::test]
async fn names_from_the_driver_and_kubelet_are_escaped() {
    let mut node = Node::bare(&machine_file(SERVER).replace("24.1.0", "24<u>&"));
    node.kubelet.start().unwrap();
    node.kubelet.record(HOSTILE, ASCEND910, vec!["Ascend910-0".into()]);
    node.start(&[]);
    page_with(&node, "driver 24&lt;u&gt;&amp;").await;
    let page = page_with(&node, "default/&quot;&gt;&lt;img src=x").await;
    assert!(!page.contains("<img") && !page.contains("<u>"), "{page}");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn in_a_browser_the_page_follows_the_node_by_itself() {
    let node = Node::running(SERVER, &[]).await;
    let address = node.status().await["http_address"].as_str().unwrap().to_owned();
    let browser = Browser::open(&format!("http://{address}/")).await;
    browser.shows("#Ascend910-6 .verdict", "healthy").await;
    let colour = "getComputedStyle(document.getElementById('Ascend910-6')).borderLeftColor";
    let healthy = browser.evaluate(colour).await;
    browser.evaluate("getSelection().selectAllChildren(document.querySelector('h3'))").await;

    node.mock("raise 6 80E01801").await;
    browser.shows("#Ascend910-6 .verdict", "faulty").await;
    browser.shows("#why-Ascend910-6", "80E01801").await;
    assert_ne!(browser.evaluate(colour).await, healthy);
    assert_eq!(browser.evaluate("getSelection().toString().trim()").await, "Ascend910-0");

    node.kubelet.record(HOSTILE, ASCEND910, vec!["Ascend910-1".into()]);
    browser.shows("#Ascend910-1 .pod", HOSTILE).await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);
    let foreign_script = "(document.head.append(Object.assign(document.createElement('script'), \
        { text: 'window.ran = true' })), 'ran' in window)";
    assert_eq!(browser.evaluate(foreign_script).await, false);

    signal(node.pid(), Signal::SIGSTOP);
    browser.shows("#silence", "The agent is not answering").await;
    signal(node.pid(), Signal::SIGCONT);
    node.mock("mend").await;
    browser.shows("#Ascend910-6 .verdict", "healthy").await;
    assert_eq!(browser.evaluate("document.getElementById('silence').hidden").await, true);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn in_a_browser_the_plots_and_the_timeline_are_drawn_and_fit_a_phone() {
    let node = Node::running("atlas-900-a3", &[]).await;
    let address = node.status().await["http_address"].as_str().unwrap().to_owned();
    let browser = Browser::open(&format!("http://{address}/")).await;
    browser.shows("#timeline", "Nothing has happened").await;
    browser.shows("#Ascend910-5", " MHz").await;

    // The browser has parsed each path, and a hot chip's line is higher than its neighbour's.
    node.mock("throttle 5 800").await;
    let line = |chip| format!("document.querySelectorAll('#Ascend910-{chip} .plot path')[1]");
    let higher = format!("{}.getBBox().y < {}.getBBox().y - 5", line(5), line(4));
    eventually("a higher line", async || (browser.evaluate(&higher).await == true).then_some(()))
        .await;
    let drawn = "[...document.querySelectorAll('.plot path')]\
        .filter(it => it.getBBox().x > 0 && getComputedStyle(it).stroke != 'none').length";
    assert_eq!(browser.evaluate(drawn).await, 16 * 3);
    let label = browser.evaluate(&format!("{}.parentNode.ariaLabel", line(5))).await;
    assert!(label.as_str().unwrap().starts_with("Temperature in the last 10 minutes: "), "{label}");

    node.kubelet.record(HOSTILE, ASCEND910, vec!["Ascend910-6".into()]);
    browser.shows("#Ascend910-6 .pod", HOSTILE).await;
    node.blip(6, "80E01801").await;
    browser.shows("#timeline li", "Ascend910-6 fault 80E01801").await;
    browser.shows("#timeline li", HOSTILE).await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);

    let mark = "getComputedStyle(document.querySelector('.strip [data-tone=bad]')).stroke";
    let light = browser.evaluate(mark).await;
    browser.become_dark_phone().await;
    assert_ne!(browser.evaluate(mark).await, light);
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth").await, PHONE_WIDTH);
    let strip = browser.evaluate("document.querySelector('.strip').clientWidth").await;
    assert!(strip.as_u64().unwrap() > 120, "{strip}");
}
