//! Certificates that have expired or soon will: those that the agent uses, and the cluster's on
//! this host.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use npu_agent_engine::clock::unix_time;
use npu_agent_engine::text_file;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::evidence::Evidence;
use super::report::Finding;
use super::validity::Validity;

const DAY: i64 = 24 * 3600;
const WARN_BEFORE_EXPIRY: i64 = 30 * DAY;
const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
const CONTROL_PLANE_PKI: [&str; 2] = ["/etc/kubernetes/pki", "/etc/kubernetes/pki/etcd"];

const RENEW_CONTROL_PLANE: &str = "On each control-plane node, run `kubeadm certs renew all` and restart the control plane's pods.";
const ROTATE_CA: &str = "Rotate the cluster's CA, which `kubeadm certs renew` does not do.";

struct Certificate {
    name: String,
    validity: Validity,
    cure: &'static str,
    /// Whether its expiry is a failure rather than a warning.
    required: bool,
}

pub fn check(evidence: &Evidence) -> Finding {
    let mut all = in_use(evidence);
    all.extend(on_host(evidence));
    let Some(first) = all.iter().min_by_key(|certificate| certificate.validity.end) else {
        return Finding::skipped("none can be read");
    };
    let now = unix_time().as_secs().cast_signed();
    let problems = all.iter().filter_map(|certificate| certificate.problem(now));
    Finding::combine(problems).unwrap_or_else(|| {
        let (name, end) = (&first.name, first.validity.end);
        Finding::pass(format!("{} read; the first to end is {name}, at {end}", all.len()))
    })
}

impl Certificate {
    fn problem(&self, now: i64) -> Option<Finding> {
        let Self { name, validity: Validity { start, end }, cure, required } = self;
        let remaining = end.as_second() - now;
        let lifetime = end.as_second() - start.as_second();
        // Kubelet renews its certificates by 90% of their lifetime, however short that is.
        let warning_period = WARN_BEFORE_EXPIRY.min(lifetime / 10);
        if remaining < 0 {
            Some(Finding::fail_or_warn(*required, format!("{name} ended at {end}"), *cure))
        } else if now < start.as_second() {
            Some(Finding::warn(format!("{name} starts at {start}"), "Check this node's clock."))
        } else if remaining < warning_period {
            Some(Finding::warn(format!("{name} ends at {end}, in {} days", remaining / DAY), *cure))
        } else {
            None
        }
    }
}

fn in_pem(pem: &[u8]) -> Vec<Validity> {
    CertificateDer::pem_slice_iter(pem).flatten().filter_map(|der| Validity::of(&der)).collect()
}

fn in_file(path: &Path) -> Vec<Validity> {
    in_pem(text_file::read(path).ok().flatten().unwrap_or_default().as_bytes())
}

/// While a CA is rotated, its bundle holds the old one too.
fn newest(bundle: Vec<Validity>) -> Option<Validity> {
    bundle.into_iter().max_by_key(|validity| validity.end)
}

fn in_use(Evidence { api, settings, .. }: &Evidence) -> Vec<Certificate> {
    let mut all = Vec::new();
    let mut add = |name: &str, validity: Option<Validity>, cure| {
        if let Some(validity) = validity {
            all.push(Certificate { name: name.into(), validity, cure, required: true });
        }
    };
    if let Some(config) = &api.config {
        let mut roots: Vec<_> =
            config.root_cert.iter().flatten().filter_map(|der| Validity::of(der)).collect();
        roots.extend(config.root_cert_file.iter().flat_map(|path| in_file(path)));
        add("the cluster CA", newest(roots), ROTATE_CA);
        let user = &config.auth_info;
        let chain = match (&user.client_certificate_data, &user.client_certificate) {
            (Some(data), _) => in_pem(&BASE64_STANDARD.decode(data.trim()).unwrap_or_default()),
            (None, Some(path)) => in_file(Path::new(path)),
            (None, None) => Vec::new(),
        };
        add(
            "our client certificate",
            chain.first().copied(),
            "Issue a new kubeconfig for the agent.",
        );
    }
    let served = api.answered().and_then(|answers| Validity::of(answers.certificate.as_ref()?));
    add("the API server's certificate", served, RENEW_CONTROL_PLANE);
    let own = settings.tls_cert_file.as_ref().and_then(|path| in_file(path).first().copied());
    add(
        "tls-cert-file",
        own,
        "Replace tls-cert-file and tls-key-file; the agent reads them again.",
    );
    all
}

fn on_host(Evidence { host, .. }: &Evidence) -> Vec<Certificate> {
    const ROTATE: &str = "Set rotateCertificates in kubelet's settings, and approve its request in `kubectl get csr`. After the end, join the node again.";
    const RECREATE: &str = "Remove kubelet.crt and kubelet.key, and restart kubelet.";
    let kubelet = [
        ("kubelet-client-current.pem", ROTATE),
        ("kubelet-server-current.pem", ROTATE),
        ("kubelet.crt", RECREATE),
    ];
    let kubelet = kubelet.map(|(name, cure)| (Path::new(KUBELET_PKI).join(name), cure));
    let control_plane = CONTROL_PLANE_PKI
        .iter()
        .flat_map(|directory| host.entries(directory))
        .filter(|path| path.extension().is_some_and(|extension| extension == "crt"))
        .map(|path| (path, RENEW_CONTROL_PLANE));
    let read = |(path, cure): (PathBuf, &'static str)| {
        let chain = in_file(&host.locate(&path)?);
        let name = path.display().to_string();
        let (validity, cure) = if name.ends_with("ca.crt") {
            (newest(chain)?, ROTATE_CA)
        } else {
            (*chain.first()?, cure)
        };
        // Few clients check kubelet's self-signed certificate.
        let required = path != Path::new(KUBELET_PKI).join("kubelet.crt");
        Some(Certificate { name, validity, cure, required })
    };
    kubelet.into_iter().chain(control_plane).filter_map(read).collect()
}
