//! Secrets that are planted wherever a bundle could meet one.

use serde_json::json;

use super::*;

const SECRET: &str = "hunter2";

#[tokio::test]
async fn no_planted_secret_reaches_the_bundle() {
    let node = without_tool();
    let settings =
        format!("# {SECRET}\nacceptance-test: /test # {SECRET}\npolicy:\n  withhold: [hang]\n");
    fs::write(node.path("config.yaml"), &settings).unwrap();
    fs::write(node.path("tls.key"), SECRET).unwrap();
    node.install_script("/test", &format!("echo logging in with {SECRET}; exit 1"));
    install_npu_smi(&node, "env");
    let login = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "false",
        "args": [SECRET],
        "env": [{"name": "LOGIN", "value": SECRET}],
    });
    let api_server = node.api_listener().await;
    let server = format!("http://{}", api_server.local_addr().unwrap());
    node.write_kubeconfig(json!({"server": server}), json!({"exec": login}));
    let kernel = [
        format!("6,1,1,-;Kernel command line: root=/dev/sda luks={SECRET}"),
        format!("7,2,2,-;  with environment:\n7,3,3,-;    luks={SECRET}"),
        format!("30,4,4,-;a program wrote {SECRET}\n6,5,5,-;a link is down\n"),
    ];
    put(&node, "/dev/kmsg", &kernel.join("\n"));
    put(&node, "/proc/cmdline", SECRET);
    put(&node, "/var/log/pods/ml_train_1/main/0.log", SECRET);
    let log = format!("cannot reach https://li:{SECRET}@proxy/ with token={SECRET}\n");
    put(&node, "/var/log/pods/npu_a_2/npu-agent/0.log", &log);

    let node = start(node, &["--config=config.yaml"]).await;
    let accepted = async || node.output("test 1").await.status.success().then_some(());
    eventually("the test to be accepted", accepted).await;
    node.status_when("the test's output", |status| status.to_string().contains(SECRET)).await;
    node.succeed(&format!("cordon 2 --note password={SECRET}")).await;
    fs::write(node.path("config.yaml"), settings + &format!("registry:\n  login: {SECRET}\n"))
        .unwrap();

    let mut command = node.command(&["bundle", "--node-name=node"]);
    let bundle = Bundle::of(command.env("LOGIN", SECRET).output().await.unwrap());
    for (path, text) in &bundle.0 {
        let line = text.lines().find(|line| line.contains(SECRET));
        assert_eq!(line, None, "in {path}");
    }
    bundle.has(
        "settings/config.yaml",
        "\nacceptance-test: /test\npolicy:\n  withhold: [hang]\nregistry:",
    );
    bundle.has("logs/recent.log", "acceptance test over");
    bundle.has("logs/pod-0.log", "https://[removed]@proxy/");
    bundle.has("status.json", "password=[removed]");
    bundle.has("state.json", "password=[removed]");
    bundle.has("dmesg", "a link is down");
    bundle.has(AFTER, "LD_LIBRARY_PATH=");
}
