//! An API server on loopback, which answers only what `doctor` asks.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, Uri};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use k8s_openapi::jiff::{SignedDuration, Timestamp, fmt::rfc2822};
use rcgen::{Certificate, CertificateParams, KeyPair, date_time_ymd};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::node::Node;

#[derive(Clone, Copy, Default)]
pub struct ApiServer {
    pub seconds_ahead: i64,
    /// Verb and resource.
    pub denied: &'static [(&'static str, &'static str)],
    pub unauthorized: bool,
    /// That its certificate and the client's have left; 300 if absent.
    pub days: Option<i64>,
}

/// Self-signed, for a year that ends in so many days.
pub fn certificate(days: i64) -> (Certificate, KeyPair) {
    const DAY: i64 = 24 * 3600;
    let end = Timestamp::now().as_second() + days * DAY + 3600;
    let at = |second: i64| date_time_ymd(1970, 1, 1) + Duration::from_secs(second as u64);
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    (params.not_before, params.not_after) = (at(end - 365 * DAY), at(end));
    let key = KeyPair::generate().unwrap();
    (params.self_signed(&key).unwrap(), key)
}

impl ApiServer {
    /// Writes the node's kubeconfig, and serves until the test ends.
    pub async fn serve(self, node: &Node) -> SocketAddr {
        let (certificate, key) = certificate(self.days.unwrap_or(300));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (pem, key_pem) = (
            BASE64_STANDARD.encode(certificate.pem()),
            BASE64_STANDARD.encode(key.serialize_pem()),
        );
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{address}"), "certificate-authority-data": pem}}],
            "users": [{"name": "test", "user": {"client-certificate-data": pem, "client-key-data": key_pem}}],
        });
        fs::write(node.path("kubeconfig"), config.to_string()).unwrap();

        let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
        #[expect(deprecated, reason = "ring is the only provider built")]
        let builder = ServerConfig::builder().with_no_client_auth();
        let tls = builder.with_single_cert(vec![certificate.der().clone()], key).unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(tls));
        let routes = Router::new().fallback(move |uri: Uri, body: String| async move {
            let now = Timestamp::now() + SignedDuration::from_secs(self.seconds_ahead);
            let date = rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&now).unwrap();
            let status = if self.unauthorized { StatusCode::UNAUTHORIZED } else { StatusCode::OK };
            (status, [("date", date)], self.answer(&uri, &body).to_string())
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (handshake, service) =
                    (acceptor.accept(stream), TowerToHyperService::new(routes.clone()));
                tokio::spawn(async move {
                    let stream = TokioIo::new(handshake.await.ok()?);
                    http1::Builder::new().serve_connection(stream, service).await.ok()
                });
            }
        });
        address
    }

    fn answer(self, uri: &Uri, body: &str) -> Value {
        if uri.path().ends_with("/selfsubjectaccessreviews") {
            let mut review: Value = serde_json::from_str(body).unwrap();
            let need = &review["spec"]["resourceAttributes"];
            let denied = self
                .denied
                .iter()
                .any(|(verb, what)| need["verb"] == *verb && need["resource"] == *what);
            review["status"] = json!({"allowed": !denied});
            return review;
        }
        let info =
            json!({"containerRuntimeVersion": "containerd://2.1.0", "kubeletVersion": "v1.34.1"});
        let node = json!({"metadata": {"name": "node"}, "status": {"nodeInfo": info}});
        let asked = uri.query().is_some_and(|query| query.ends_with("%3Dnode"));
        json!({"metadata": {}, "items": Vec::from_iter(asked.then_some(node))})
    }
}
