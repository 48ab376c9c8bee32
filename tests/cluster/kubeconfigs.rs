//! Each kind of kubeconfig reaches a loopback server, first with kubectl and then with our binary.
//! It needs the lab's kubectl, and no lab.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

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
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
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

/// It has the form of an OIDC token that is valid until 2100.
fn token() -> String {
    format!("e30.{}.eA", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":4102444800}"#))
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
    let folder = tempfile::tempdir().unwrap();
    let dir = folder.path();
    stdout(
        Command::new("sh")
            .args(["-ec", FILES])
            .env("TOKEN", token())
            .current_dir(dir)
            .output()
            .unwrap(),
    )
    .unwrap();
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
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        });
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
    let output = tokio::time::timeout(Duration::from_secs(60), command.output()).await;
    stdout(output.expect("kubectl was left running").unwrap()).unwrap();

    let names = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with("kubectl-npu")).count(), 0);
}
