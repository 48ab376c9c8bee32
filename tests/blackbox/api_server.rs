//! An API server on loopback, with one node called `node`. Only its watches of pods, of ConfigMaps
//! and of that node show changes. The tests in `tests/cluster` have a real one.

mod config_maps;
mod leases;
mod nodes;
pub mod outage;
pub mod pods;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use k8s_openapi::jiff::fmt::rfc2822;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::certificates::self_signed;
use crate::node::Node;

/// What is wrong with a server.
#[derive(Clone, Copy, Default)]
pub struct Flaws {
    pub seconds_ahead: i64,
    /// The verbs and resources that an access review denies.
    pub denied: &'static [(&'static str, &'static str)],
    /// An access review denies every request.
    pub denies_all: bool,
    pub unauthorized: bool,
    /// It speaks only HTTP/1.1, as some proxies do.
    pub no_http2: bool,
    /// That its certificate and the client's have left; 300 if absent.
    pub days: Option<i64>,
}

/// By name, in any namespace.
#[derive(Default)]
pub struct Objects {
    pub pods: BTreeMap<String, Value>,
    pub claims: BTreeMap<String, Value>,
    pub config_maps: BTreeMap<String, Value>,
    pub slices: BTreeMap<String, Value>,
    pub slice_writes: usize,
    pub leases: BTreeMap<String, Value>,
    /// A list of nodes has these after the agent's own.
    pub other_nodes: Vec<Value>,
    /// Every Eviction that was sent, whatever its answer.
    pub evictions: Vec<Value>,
    /// The pods that an Eviction has ended.
    pub evicted: Vec<String>,
    /// By pod.
    pub refusals: BTreeMap<&'static str, pods::Refusal>,
    /// The body of every request that had one.
    pub written: Vec<Value>,
    /// A request whose path contains one of these is answered with 403, and noted in `refused`.
    pub forbidden: Vec<&'static str>,
    pub refused: Vec<String>,
    /// The path and query of every request.
    pub requests: Vec<String>,
    /// The next watch of pods is told that its resource version has expired.
    pub expiry: Option<Expiry>,
}

/// The two forms of a 410.
#[derive(Clone, Copy)]
pub enum Expiry {
    HttpStatus,
    ErrorEvent,
}

#[derive(Default)]
struct WatchEvents {
    /// Every change of one kind of object. A resource version is a place in it.
    log: Vec<Value>,
    /// Watches get no change past this resource version.
    held_at: Option<usize>,
}

impl WatchEvents {
    fn after(&self, version: usize) -> &[Value] {
        self.log.get(version..self.held_at.unwrap_or(self.log.len())).unwrap_or_default()
    }
}

#[derive(Clone)]
pub struct ApiServer {
    pub address: SocketAddr,
    flaws: Flaws,
    objects: Arc<Mutex<Objects>>,
    events: watch::Sender<WatchEvents>,
    node_events: watch::Sender<WatchEvents>,
    config_map_events: watch::Sender<WatchEvents>,
    pub traffic: outage::Traffic,
}

impl ApiServer {
    /// Writes the node's kubeconfig, and serves until the test ends.
    pub async fn serve(node: &Node) -> Self {
        Self::flawed(node, Flaws::default()).await
    }

    pub async fn flawed(node: &Node, flaws: Flaws) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let acceptor = secure(node, address, flaws);
        let (objects, events, node_events, config_map_events, traffic) = Default::default();
        let server =
            Self { address, flaws, objects, events, node_events, config_map_events, traffic };
        let shared = server.clone();
        let routes =
            Router::new().fallback(move |method: Method, uri: Uri, body: String| async move {
                shared.objects().requests.push(uri.path_and_query().unwrap().to_string());
                let answer = shared.respond(method.clone(), uri.clone(), body);
                shared.traffic.pass(&method, &uri, answer).await
            });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (handshake, service) =
                    (acceptor.accept(stream), TowerToHyperService::new(routes.clone()));
                tokio::spawn(async move {
                    let stream = TokioIo::new(handshake.await.ok()?);
                    let http = auto::Builder::new(TokioExecutor::new());
                    http.serve_connection(stream, service).await.ok()
                });
            }
        });
        server
    }

    async fn respond(&self, method: Method, uri: Uri, body: String) -> Response {
        let (status, answer) = if self.flaws.unauthorized {
            failure(StatusCode::UNAUTHORIZED, "Unauthorized")
        } else if self.forbids(&uri) {
            failure(StatusCode::FORBIDDEN, "Forbidden")
        } else if let Some(expiry) = self.expiry(&uri) {
            expiry
        } else if let Some(answer) = self.answer_with_status(&method, &uri, &body) {
            answer
        } else if let Some(answer) = self.answer(method, uri, &body).await {
            (StatusCode::OK, answer)
        } else {
            failure(StatusCode::NOT_FOUND, "NotFound")
        };
        let now = Timestamp::now() + SignedDuration::from_secs(self.flaws.seconds_ahead);
        let date = rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&now).unwrap();
        (status, [("date", date)], answer).into_response()
    }

    pub fn objects(&self) -> MutexGuard<'_, Objects> {
        self.objects.lock().unwrap()
    }

    pub fn version(&self) -> usize {
        self.events.borrow().log.len()
    }

    /// Makes the watches of pods lag behind all else. `None` lets them catch up.
    pub fn hold_watches_at(&self, version: Option<usize>) {
        self.events.send_modify(|events| events.held_at = version);
    }

    /// Whether a watch has taken in the pods of this version, and asked for more.
    pub fn is_watched_from(&self, version: usize) -> bool {
        let from = format!("resourceVersion={version}");
        let is_that_watch = |request: &String| {
            request.contains("/pods?")
                && request.contains("watch=")
                && request.split('&').any(|parameter| parameter == from)
        };
        self.objects().requests.iter().any(is_that_watch)
    }

    /// `kind` is that of the event which watchers get.
    pub fn change_pod(&self, kind: &str, name: &str, edit: impl FnOnce(&mut Value)) {
        let pods = &mut self.objects().pods;
        let pod = pods.entry(name.to_owned()).or_default();
        edit(pod);
        pod["metadata"]["resourceVersion"] = json!((self.version() + 1).to_string());
        self.events.send_modify(|events| events.log.push(json!({"type": kind, "object": pod})));
        pods.retain(|known, _| known != name || kind != "DELETED");
    }

    fn forbids(&self, uri: &Uri) -> bool {
        let mut objects = self.objects();
        let forbidden = objects.forbidden.iter().any(|path| uri.path().contains(path));
        objects.refused.extend(forbidden.then(|| uri.path().to_owned()));
        forbidden
    }

    fn expiry(&self, uri: &Uri) -> Option<(StatusCode, String)> {
        if !(uri.path().ends_with("/pods") && uri.query()?.contains("watch=")) {
            return None;
        }
        let (status, body) = failure(StatusCode::GONE, "Expired");
        Some(match self.objects().expiry.take()? {
            Expiry::HttpStatus => (status, body),
            Expiry::ErrorEvent => {
                (StatusCode::OK, format!("{{\"type\": \"ERROR\", \"object\": {body}}}\n"))
            }
        })
    }

    /// The requests that have several ways to fail. `None` for all others.
    fn answer_with_status(
        &self,
        method: &Method,
        uri: &Uri,
        body: &str,
    ) -> Option<(StatusCode, String)> {
        let body: Value = serde_json::from_str(body).unwrap_or_default();
        let answer = match uri.path().split('/').collect::<Vec<_>>()[..] {
            [.., "pods", name, "eviction"] => self.evict(name, &body),
            [.., "pods", name, "status"] => self.patch_pod_status(name, &body),
            [.., "configmaps", name] if method == Method::GET => self.config_map(name),
            [.., "configmaps", _] if method == Method::PUT => self.write_config_map(method, &body),
            [.., "configmaps"] if method == Method::POST => self.write_config_map(method, &body),
            [.., "leases", name] => self.lease(method, name, &body),
            [.., "leases"] if method == Method::POST => {
                self.lease(method, body["metadata"]["name"].as_str()?, &body)
            }
            _ => return None,
        };
        self.objects().written.extend(body.is_object().then_some(body));
        Some(answer)
    }

    async fn answer(&self, method: Method, uri: Uri, body: &str) -> Option<String> {
        let query = |key| uri.query()?.split('&').find_map(|parameter| parameter.strip_prefix(key));
        let (parent, last) = uri.path().rsplit_once('/')?;
        if query("watch=").is_some() {
            let seen: usize = query("resourceVersion=")?.parse().ok()?;
            let mut events = self.events_of(last).subscribe();
            let is_followed = ["pods", "nodes"].contains(&last);
            if last == "configmaps" {
                let name = query("fieldSelector=metadata.name%3D")?;
                let limit = Duration::from_secs(query("timeoutSeconds=")?.parse().ok()?);
                return Some(
                    timeout(limit, self.config_map_news(name, seen)).await.unwrap_or_default(),
                );
            }
            let limit = Duration::from_secs(query("timeoutSeconds=")?.parse().ok()?);
            let news = events.wait_for(|events| is_followed && !events.after(seen).is_empty());
            let Ok(news) = timeout(limit, news).await else { return Some(String::new()) };
            return Some(news.ok()?.after(seen).iter().map(|event| format!("{event}\n")).collect());
        }
        let body: Value = serde_json::from_str(body).unwrap_or_default();
        self.objects().written.extend(body.is_object().then(|| body.clone()));
        let answer = match (method, parent.rsplit('/').next()?, last) {
            (_, "pods", name) => self.annotate(name, &body["metadata"]["annotations"])?,
            (_, "resourceclaims", name) => self.objects().claims.get(name)?.clone(),
            (Method::DELETE, "resourceslices", name) => self.objects().slices.remove(name)?,
            (Method::GET, _, kind) => self.list(kind, query("fieldSelector=metadata.name%3D")),
            (_, "resourceslices", _) | (.., "resourceslices") => {
                let mut objects = self.objects();
                objects.slice_writes += 1;
                objects.slices.insert(body["metadata"]["name"].as_str()?.into(), body.clone());
                body
            }
            (.., "selfsubjectaccessreviews") => self.review(body),
            (Method::PATCH, ..) => self.patch_node(&body),
            _ => body,
        };
        Some(answer.to_string())
    }

    fn events_of(&self, kind: &str) -> &watch::Sender<WatchEvents> {
        match kind {
            "nodes" => &self.node_events,
            "configmaps" => &self.config_map_events,
            _ => &self.events,
        }
    }

    fn list(&self, kind: &str, name: Option<&str>) -> Value {
        let objects = self.objects();
        let mut items = match kind {
            "nodes" => [vec![self.node()], objects.other_nodes.clone()].concat(),
            "leases" => objects.leases.values().cloned().collect(),
            "pods" => objects.pods.values().cloned().collect(),
            "configmaps" => objects.config_maps.values().cloned().collect(),
            "resourceslices" => objects.slices.values().cloned().collect(),
            _ => Vec::new(),
        };
        items.retain(|item| name.is_none_or(|name| item["metadata"]["name"] == name));
        let version = self.events_of(kind).borrow().log.len().to_string();
        json!({"metadata": {"resourceVersion": version}, "items": items})
    }

    fn annotate(&self, pod: &str, annotations: &Value) -> Option<Value> {
        self.objects().pods.get(pod)?;
        for (key, value) in annotations.as_object().into_iter().flatten() {
            self.change_pod("MODIFIED", pod, |object| {
                object["metadata"]["annotations"][key] = value.clone()
            });
        }
        self.objects().pods.get(pod).cloned()
    }

    fn review(&self, mut review: Value) -> Value {
        let need = &review["spec"]["resourceAttributes"];
        let matches =
            |(verb, what): &(&str, &str)| need["verb"] == *verb && need["resource"] == *what;
        let denied = self.flaws.denies_all || self.flaws.denied.iter().any(matches);
        review["status"] = json!({"allowed": !denied});
        review
    }
}

fn failure(status: StatusCode, reason: &str) -> (StatusCode, String) {
    (status, json!({"status": "Failure", "reason": reason, "code": status.as_u16()}).to_string())
}

/// One certificate is the server's, its authority's and the client's.
fn secure(node: &Node, address: SocketAddr, flaws: Flaws) -> TlsAcceptor {
    let (certificate, key) = self_signed(flaws.days.unwrap_or(300));
    let [pem, key_pem] =
        [certificate.pem(), key.serialize_pem()].map(|pem| BASE64_STANDARD.encode(pem));
    node.write_kubeconfig(
        json!({"server": format!("https://{address}"), "certificate-authority-data": pem}),
        json!({"client-certificate-data": pem, "client-key-data": key_pem}),
    );
    let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
    #[expect(deprecated, reason = "ring is the only provider built")]
    let builder = ServerConfig::builder().with_no_client_auth();
    let mut config = builder.with_single_cert(vec![certificate.der().clone()], key).unwrap();
    if !flaws.no_http2 {
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    }
    Arc::new(config).into()
}
