//! Kubelet's HTTPS port, where the vendor's plugin asks for `/pods`. It lists none.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use hyper::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use rustls::crypto::ring;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

const PORT: u16 = 10250;
const NO_PODS: &str = r#"{"kind":"PodList","apiVersion":"v1","metadata":{},"items":[]}"#;

pub async fn serve(lab_directory: &str, node_address: &str) -> Result<()> {
    let certificate = CertificateDer::from_pem_file(format!("{lab_directory}/node.crt"))?;
    let key = PrivateKeyDer::from_pem_file(format!("{lab_directory}/node.key"))?;
    #[allow(deprecated, reason = "it is the provider that the agent has")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    let tls = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind((node_address, PORT)).await?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let handshake = tls.accept(stream);
            tokio::spawn(async move {
                let stream = TokioIo::new(handshake.await?);
                let pods =
                    service_fn(async |_| Ok::<_, Infallible>(Response::new(NO_PODS.to_owned())));
                anyhow::Ok(http1::Builder::new().serve_connection(stream, pods).await?)
            });
        }
    });
    Ok(())
}
