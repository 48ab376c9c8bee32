//! The TLS configuration, kept in step with its files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use crate::config::Settings;
use npu_agent_engine::text_file;

#[derive(Clone)]
pub struct Tls {
    files: Files,
    interval: Duration,
    config: watch::Sender<Arc<ServerConfig>>,
}

impl Tls {
    /// `None` if the settings ask for plain HTTP.
    pub fn load(settings: &Settings) -> Result<Option<Self>> {
        let client_ca = settings.tls_client_ca_file.as_deref();
        let (cert, key) = match (&settings.tls_cert_file, &settings.tls_key_file) {
            (Some(cert), Some(key)) => (cert, key),
            (Some(_), None) => bail!("tls-cert-file needs tls-key-file"),
            (None, Some(_)) => bail!("tls-key-file needs tls-cert-file"),
            (None, None) if client_ca.is_none() => return Ok(None),
            (None, None) => bail!("tls-client-ca-file needs tls-cert-file and tls-key-file"),
        };
        let files = Files {
            cert: File::read("tls-cert-file", cert),
            key: File::read("tls-key-file", key),
            client_ca: client_ca.map(|path| File::read("tls-client-ca-file", path)),
        };
        let config = watch::Sender::new(files.config()?);
        Ok(Some(Self { files, interval: settings.poll_interval, config }))
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.config.borrow().clone().into()
    }

    pub(super) fn checks_clients(&self) -> bool {
        self.files.client_ca.is_some()
    }

    /// Compares contents, which notices every way of replacing a file, a swapped symlink included.
    pub(super) async fn follow(&self) -> Result<()> {
        let (mut tried, mut previous) = (self.files.clone(), self.files.clone());
        loop {
            sleep(self.interval).await;
            let files = previous.clone();
            let files = spawn_blocking(move || files.read_again()).await?;
            // Two equal readings, so that a renewal caught between its files raises no alarm.
            if files == previous && files != tried {
                match files.config() {
                    Ok(config) => {
                        self.config.send_replace(config);
                        info!("reloaded the TLS files");
                    }
                    Err(why) => warn!(why = format!("{why:#}"), "keeping the last good TLS files"),
                }
                tried = files.clone();
            }
            previous = files;
        }
    }
}

#[derive(Clone, PartialEq)]
struct Files {
    cert: File,
    key: File,
    client_ca: Option<File>,
}

impl Files {
    fn read_again(&self) -> Self {
        let again = |file: &File| File::read(file.setting, &file.path);
        Self {
            cert: again(&self.cert),
            key: again(&self.key),
            client_ca: self.client_ca.as_ref().map(again),
        }
    }

    fn config(&self) -> Result<Arc<ServerConfig>> {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but kube uses it too"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let clients = match &self.client_ca {
            // Kubelet's probes have no certificate, so a missing one is refused route by route.
            Some(file) => {
                let roots = file.parse(authorities)?;
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .allow_unauthenticated()
                    .build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(self.cert.parse(certificates)?, self.key.parse(private_key)?)
            .with_context(|| {
                format!("{} and {} are not a usable pair", self.cert.name(), self.key.name())
            })?;
        Ok(config.into())
    }
}

#[derive(Clone, PartialEq)]
struct File {
    setting: &'static str,
    path: PathBuf,
    contents: text_file::Contents,
}

impl File {
    fn read(setting: &'static str, path: &Path) -> Self {
        Self { setting, path: path.to_owned(), contents: text_file::read(path) }
    }

    fn name(&self) -> String {
        format!("{} {}", self.setting, self.path.display())
    }

    fn parse<T>(&self, parser: fn(&[u8]) -> Result<T>) -> Result<T> {
        let parsed = match &self.contents {
            Ok(Some(text)) => parser(text.as_bytes()),
            Ok(None) => Err(anyhow!("No such file")),
            Err(why) => Err(anyhow!("{why}")),
        };
        parsed.with_context(|| self.name())
    }
}

fn certificates(text: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> =
        CertificateDer::pem_slice_iter(text).collect::<Result<_, _>>().map_err(damaged)?;
    ensure!(!all.is_empty(), "it holds no PEM certificate");
    Ok(all)
}

fn authorities(text: &[u8]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(text)? {
        roots.add(certificate)?;
    }
    Ok(roots)
}

fn private_key(text: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let first = PrivateKeyDer::pem_slice_iter(text).next();
    first.context("it holds no unencrypted PEM private key")?.map_err(damaged)
}

/// The parser's own error may quote the file, and so put a key in the log.
fn damaged(_: pem::Error) -> anyhow::Error {
    anyhow!("its PEM is damaged or cut short")
}
