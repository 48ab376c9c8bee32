//! Each kind of kubeconfig reaches a loopback server, first with kubectl and then with our binary.
//! It needs the lab's kubectl, and no lab.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::lab::stdout;
use crate::node::BINARY;

const FILES: &str = r#"
key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.crt -addext subjectAltName=IP:127.0.0.1
openssl req -x509 $key -subj /CN=api -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:api.test
printf '%s\n' "$TOKEN" >token
cat >login <<END
#!/bin/sh
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "$TOKEN"}}'
END
chmod +x login"#;
/// Only the proxies know where this is.
const BEHIND_PROXY: &str = "https://api.test";
const PATH_PREFIX: &str = "/k8s/one";
const PATIENCE: Duration = Duration::from_secs(60);

/// It has the form of an OIDC token that is valid until 2100.
fn token() -> String {
    format!("e30.{}.eA", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":4102444800}"#))
}

fn folder_with_credentials() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", FILES]).env("TOKEN", token()).current_dir(&folder);
    stdout(shell.output().unwrap()).unwrap();
    folder
}

fn kubeconfig(cluster: Value, user: Value) -> Value {
    json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    })
}

fn acceptor(dir: &Path, name: &str) -> TlsAcceptor {
    let certificate = CertificateDer::from_pem_file(dir.join(format!("{name}.crt"))).unwrap();
    let key = PrivateKeyDer::from_pem_file(dir.join(format!("{name}.key"))).unwrap();
    #[expect(deprecated, reason = "ring is the only provider built")]
    let builder = ServerConfig::builder().with_no_client_auth();
    Arc::new(builder.with_single_cert(vec![certificate], key).unwrap()).into()
}

/// Returns the port.
async fn listen<Work>(serve: impl Fn(TcpStream) -> Work + Send + 'static) -> u16
where
    Work: Future<Output = Option<()>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    port
}

/// A cluster with no objects, under `prefix`.
async fn api_server(tls: TlsAcceptor, prefix: &'static str) -> u16 {
    let routes = Router::new().fallback(move |uri: Uri, headers: HeaderMap| async move {
        if headers.get("authorization").is_none_or(|given| *given != format!("Bearer {}", token()))
        {
            return Err(StatusCode::UNAUTHORIZED);
        }
        let nodes =
            json!({"name": "nodes", "kind": "Node", "namespaced": false, "verbs": ["list"]});
        let answer = match uri.path().strip_prefix(prefix).ok_or(StatusCode::NOT_FOUND)? {
            "/api" => json!({"kind": "APIVersions", "versions": ["v1"]}),
            "/apis" => json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": []}),
            "/api/v1" => {
                json!({"kind": "APIResourceList", "groupVersion": "v1", "resources": [nodes]})
            }
            _ => json!({"kind": "NodeList", "apiVersion": "v1", "metadata": {}, "items": []}),
        };
        Ok(([("content-type", "application/json")], answer.to_string()))
    });
    serve_https(tls, routes).await
}

/// Returns the port.
async fn serve_https(tls: TlsAcceptor, routes: Router) -> u16 {
    listen(move |stream| {
        let (handshake, service) = (tls.accept(stream), TowerToHyperService::new(routes.clone()));
        async move {
            let stream = TokioIo::new(handshake.await.ok()?);
            auto::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await.ok()
        }
    })
    .await
}

/// Answers HTTP's CONNECT or SOCKS 5, and always connects to `port`.
async fn tunnel(mut client: impl AsyncRead + AsyncWrite + Unpin, port: u16) -> Option<()> {
    const SOCKS: u8 = 5;
    let mut request = Vec::with_capacity(4096);
    client.read_buf(&mut request).await.ok()?;
    if request.first() == Some(&SOCKS) {
        client.write_all(&[SOCKS, 0]).await.ok()?;
        client.read_buf(&mut request).await.ok()?;
        client.write_all(&[SOCKS, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.ok()?;
    } else {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
    }
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    copy_bidirectional(&mut client, &mut server).await.ok()?;
    Some(())
}

fn lab_tools() -> PathBuf {
    let default = || std::env::home_dir().unwrap().join(".cache/node-lab");
    std::env::var_os("NODE_LAB_CACHE").map_or_else(default, PathBuf::from).join("k8s/bin")
}

#[derive(Default)]
struct Case {
    cluster: Value,
    user: Value,
    variables: Vec<(&'static str, String)>,
    flags: Vec<String>,
}

#[tokio::test]
async fn every_kubeconfig_that_kubectl_can_use_works() {
    let folder = folder_with_credentials();
    let dir = folder.path();
    let api = api_server(acceptor(dir, "api"), "").await;
    let under_path = api_server(acceptor(dir, "api"), PATH_PREFIX).await;
    let own_authority = api_server(acceptor(dir, "ca"), "").await;
    let proxy = listen(move |client| tunnel(client, api)).await;
    let tls = acceptor(dir, "api");
    let tls_proxy = listen(move |client| {
        let handshake = tls.accept(client);
        async move { tunnel(handshake.await.ok()?, api).await }
    })
    .await;

    let url = |scheme: &str, port: u16| format!("{scheme}://127.0.0.1:{port}");
    let cluster = |cluster| Case { cluster, ..Case::default() };
    let user = |user| Case { user, ..Case::default() };
    let through = |proxy| cluster(json!({"server": BEHIND_PROXY, "proxy-url": proxy}));
    let with_path = url("https", under_path) + PATH_PREFIX;
    let login = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "./login", "interactiveMode": "Never"});
    let oidc =
        json!({"id-token": token(), "client-id": "npu", "idp-issuer-url": url("https", api)});
    let in_dir = |name: &str| dir.join(name).display().to_string();
    let https_proxy = ("HTTPS_PROXY", url("http", proxy));
    let cases = [
        cluster(json!({"tls-server-name": "api.test"})),
        cluster(json!({"server": with_path})),
        cluster(json!({"server": url("https", own_authority)})),
        cluster(json!({"certificate-authority": null, "insecure-skip-tls-verify": true})),
        through(url("http", proxy)),
        through(url("https", tls_proxy)),
        through(url("socks5", proxy)),
        Case { variables: vec![https_proxy], ..cluster(json!({"server": BEHIND_PROXY})) },
        // Only a direct connection finds this server's path.
        Case {
            variables: vec![("HTTPS_PROXY", url("http", proxy)), ("NO_PROXY", "127.0.0.1".into())],
            ..cluster(json!({"server": with_path}))
        },
        user(json!({"tokenFile": "token"})),
        user(json!({"exec": login})),
        user(json!({"auth-provider": {"name": "oidc", "config": oidc}})),
        Case {
            variables: vec![("KUBECONFIG", [in_dir("absent"), in_dir("config")].join(":"))],
            ..Case::default()
        },
        Case {
            flags: vec!["-s".into(), with_path.clone(), format!("--token={}", token())],
            ..user(json!({"token": "wrong"}))
        },
    ];
    for case in cases {
        let mut cluster = json!({"server": url("https", api), "certificate-authority": "ca.crt"});
        for (key, value) in case.cluster.as_object().into_iter().flatten() {
            cluster[key] = value.clone();
        }
        let user = if case.user.is_null() { json!({"token": token()}) } else { case.user };
        let config = kubeconfig(cluster, user);
        fs::write(dir.join("config"), config.to_string()).unwrap();
        for (program, line) in [("kubectl", "get nodes"), (BINARY, "fleet")] {
            let mut command = tokio::process::Command::new(program);
            command
                .env_clear()
                .current_dir("/")
                .env("PATH", lab_tools())
                .env("HOME", dir)
                .env("TMPDIR", dir);
            command.env("KUBECONFIG", dir.join("config")).envs(case.variables.clone());
            let outcome =
                stdout(command.args(line.split(' ')).args(&case.flags).output().await.unwrap());
            assert!(
                outcome.is_ok(),
                "{program} with {config} and {:?}: {outcome:?}",
                case.variables
            );
        }
    }

    // Some version managers run kubectl as the child of a script.
    let script = format!("#!/bin/sh\n'{}/kubectl' \"$@\"\nexit\n", lab_tools().display());
    fs::write(dir.join("kubectl"), script).unwrap();
    fs::set_permissions(dir.join("kubectl"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = tokio::process::Command::new(BINARY);
    command.env_clear().env("PATH", dir).env("TMPDIR", dir).env("KUBECONFIG", dir.join("config"));
    command.args(["fleet", "-s", &with_path, &format!("--token={}", token())]);
    // The output ends only once every process that has inherited it has ended.
    let output = timeout(PATIENCE, command.output()).await;
    stdout(output.expect("kubectl was left running").unwrap()).unwrap();

    let names = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with("kubectl-npu")).count(), 0);
}

#[tokio::test]
async fn an_agent_that_goes_through_kubectl_waits_as_long_as_an_overloaded_server_asks() {
    const WAIT: Duration = Duration::from_secs(2);
    let folder = folder_with_credentials();
    let dir = folder.path();
    let (sender, mut node_lists) = mpsc::unbounded_channel();
    let overloaded = Router::new().fallback(move |uri: Uri| async move {
        // The agent also lists its Node for another purpose, but only its watch asks the cache.
        let is_from_cache = uri.query().is_some_and(|query| query.contains("resourceVersion=0"));
        if uri.path() == "/api/v1/nodes" && is_from_cache {
            let _ = sender.send(Instant::now());
        }
        (StatusCode::TOO_MANY_REQUESTS, [("retry-after", WAIT.as_secs())], "Too many requests\n")
    });
    // Only kubectl accepts an authority's certificate as the server's own.
    let port = serve_https(acceptor(dir, "ca"), overloaded).await;
    let server = format!("https://127.0.0.1:{port}");
    let cluster = json!({"server": server, "certificate-authority": "ca.crt"});
    let config = kubeconfig(cluster, json!({"token": token()}));
    fs::write(dir.join("config"), config.to_string()).unwrap();

    let mut agent = tokio::process::Command::new(BINARY);
    agent.env_clear().env("PATH", lab_tools()).env("HOME", dir).env("TMPDIR", dir);
    agent.env("KUBECONFIG", dir.join("config"));
    for (variable, name) in [
        ("NPU_AGENT_HOST_ROOT", "host"),
        ("NPU_AGENT_DEVICE_PLUGIN_DIR", "plugins"),
        ("NPU_AGENT_POD_RESOURCES_SOCKET", "pods.sock"),
        ("NPU_AGENT_ADMIN_SOCKET", "admin.sock"),
        ("NPU_AGENT_STATE_DIR", "state"),
        ("NPU_AGENT_POLICY_DIR", "policy"),
    ] {
        agent.env(variable, dir.join(name));
    }
    // With this interval, the agent's own first delays are far shorter than the server's.
    agent.args(["run", "--node-name=node", "--listen=127.0.0.1:0", "--poll-interval=50ms"]);
    let _agent = agent.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();

    let mut next_list = async || timeout(PATIENCE, node_lists.recv()).await.unwrap().unwrap();
    let (first, second) = (next_list().await, next_list().await);
    assert!(second - first >= WAIT, "the agent waited only {:?}", second - first);
}
