//! The TLS configuration, kept in step with its files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use npu_agent_engine::{BlockingWorker, text_file};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

/// Without any file, the server speaks plain HTTP.
#[derive(Clone, Debug)]
pub struct TlsConfig {
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// With this, all paths but the probes need a client certificate that it has signed.
    pub client_ca_file: Option<PathBuf>,
    /// How often the files are read again.
    pub reload_interval: Duration,
}

impl TlsConfig {
    /// Checks that the settings go together, without reading their files.
    pub fn check(&self) -> Result<()> {
        match (&self.cert_file, &self.key_file, &self.client_ca_file) {
            (Some(_), Some(_), _) | (None, None, None) => Ok(()),
            (Some(_), None, _) => bail!("tls-cert-file needs tls-key-file"),
            (None, Some(_), _) => bail!("tls-key-file needs tls-cert-file"),
            (None, None, Some(_)) => {
                bail!("tls-client-ca-file needs tls-cert-file and tls-key-file")
            }
        }
    }
}

#[derive(Clone)]
pub struct Tls {
    files: Files,
    reload_interval: Duration,
    server_config: watch::Sender<Arc<ServerConfig>>,
}

impl Tls {
    /// Returns `None` if the configuration asks for plain HTTP.
    pub fn load(config: &TlsConfig) -> Result<Option<Self>> {
        config.check()?;
        let (Some(cert), Some(key)) = (&config.cert_file, &config.key_file) else {
            return Ok(None);
        };
        let client_ca = config.client_ca_file.as_deref();
        let files = Files {
            cert: File::read("tls-cert-file", cert),
            key: File::read("tls-key-file", key),
            client_ca: client_ca.map(|path| File::read("tls-client-ca-file", path)),
        };
        let server_config = watch::Sender::new(files.server_config()?);
        Ok(Some(Self { files, reload_interval: config.reload_interval, server_config }))
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.server_config.borrow().clone().into()
    }

    pub(super) fn checks_clients(&self) -> bool {
        self.files.client_ca.is_some()
    }

    /// Reloads the files when their contents change. Comparing contents notices every way of
    /// replacing a file, a swapped symlink included.
    pub(super) async fn watch_files(&self) -> Result<()> {
        let worker = BlockingWorker::default();
        let mut last_tried = self.files.clone();
        let mut previous = self.files.clone();
        loop {
            sleep(self.reload_interval).await;
            let files = previous.clone();
            let late = |why| warn!(why = format!("{why}"), "keeping the last good TLS files");
            let files = worker.run_to_end(move || files.read_again(), late).await?;
            // Wait for two equal readings. A renewal that has replaced only one of its files so
            // far would otherwise cause a warning.
            if files == previous && files != last_tried {
                match files.server_config() {
                    Ok(config) => {
                        self.server_config.send_replace(config);
                        info!("reloaded the TLS files");
                    }
                    Err(why) => warn!(why = format!("{why:#}"), "keeping the last good TLS files"),
                }
                last_tried = files.clone();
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

    fn server_config(&self) -> Result<Arc<ServerConfig>> {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but kube uses it too"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let client_verifier = match &self.client_ca {
            // Kubelet's probes have no certificate, so the handshake must succeed without one.
            // `HttpService` then refuses all other paths.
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
            .with_client_cert_verifier(client_verifier)
            .with_single_cert(self.cert.parse(certificates)?, self.key.parse(private_key)?)
            .with_context(|| {
                format!("{} and {} are not a usable pair", self.cert.name(), self.key.name())
            })?;
        Ok(config.into())
    }
}

#[derive(Clone, PartialEq)]
struct File {
    /// The name of the setting that gave the path, for error messages.
    setting: &'static str,
    path: PathBuf,
    contents: text_file::Contents,
}

impl File {
    #[expect(clippy::disallowed_methods, reason = "once the agent serves, a worker calls this")]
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

/// Replaces the parser's own error, which may quote the file and so put a key in the log.
fn damaged(_: pem::Error) -> anyhow::Error {
    anyhow!("its PEM is damaged or cut short")
}
