//! Chooses how to reach the API server: with our own client, or through kubectl.
//!
//! Our client does what a pod needs, and reads a plain kubeconfig. Kubectl does the rest, such as
//! proxies, OIDC and the certificates that rustls refuses, so that no second copy of its rules can
//! drift from the first.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use crate::client::{DirectClient, direct_client};
use crate::kubectl_proxy::{self, Launch, ProxyError};
use crate::liveness::Liveness;
use crate::retry_after::RetryAfter;

const NO_ACCESS: &str = "no cluster access";

/// What the user has said about the way to the cluster. The default is what the agent itself uses.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// Further flags of kubectl's, each as `--name=value`. Only kubectl can honour them.
    pub other_flags: Vec<OsString>,
    /// Use kubectl even where our own client would do.
    pub prefer_kubectl: bool,
    /// Kubectl may write to standard error and read standard input, as for a login.
    pub interactive: bool,
}

impl Access {
    /// A client for a command that ends.
    pub async fn client(&self) -> Result<Client> {
        self.client_with(Liveness::default(), &RetryAfter::default()).await
    }

    pub(crate) async fn client_with(
        &self,
        liveness: Liveness,
        retry_after: &RetryAfter,
    ) -> Result<Client> {
        let config = self.config().await;
        let launch = Launch {
            access: self.clone(),
            server_may_have_path: !config.as_ref().is_ok_and(|own| own.cluster_url.path() == "/"),
        };
        let config_is_read = config.is_ok();
        if self.prefer_kubectl {
            match kubectl_proxy::client(launch, retry_after.clone()).await {
                Err(ProxyError::NotInstalled) => {
                    return Ok(direct_client(config?, liveness, retry_after)?.client);
                }
                outcome => return outcome.context(NO_ACCESS),
            }
        }
        let direct = config.and_then(|config| direct_client(config, liveness.clone(), retry_after));
        let needs_kubectl = match &direct {
            _ if !self.other_flags.is_empty() => true,
            _ if !self.has_kubeconfig() => false,
            Ok(direct) => direct.has_doubts(liveness.grace).await,
            Err(_) => true,
        };
        if !needs_kubectl {
            return Ok(direct?.client);
        }
        match (kubectl_proxy::client(launch, retry_after.clone()).await, direct) {
            (Ok(client), _) => Ok(client),
            (Err(_), Ok(DirectClient { client, .. })) => Ok(client),
            (Err(kubectl_error), Err(error)) => {
                // A pod with an unreadable kubeconfig still has its service account.
                if !config_is_read
                    && !self.names_a_cluster()
                    && let Ok(config) = Config::incluster()
                {
                    return Ok(direct_client(config, liveness, retry_after)?.client);
                }
                // Where kubectl has shown its own error, ours would only distract.
                let was_shown = self.interactive && matches!(kubectl_error, ProxyError::Ended(_));
                Err(if was_shown { kubectl_error.into() } else { error.context(kubectl_error) })
            }
        }
    }

    /// The configuration as our own client reads it.
    pub async fn config(&self) -> Result<Config> {
        ensure!(self.other_flags.is_empty(), "{NO_ACCESS}: only kubectl can use these flags");
        if !self.names_a_cluster() && !self.has_kubeconfig() {
            return Config::infer().await.context(NO_ACCESS);
        }
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = Config::from_custom_kubeconfig(file.context(NO_ACCESS)?, &options).await;
        let mut config = config.context(NO_ACCESS)?;
        config.apply_debug_overrides();
        Ok(config)
    }

    /// The namespace that kubectl would use.
    pub async fn namespace(&self) -> String {
        if let Some(namespace) = &self.namespace {
            return namespace.clone();
        }
        if let Ok(config) = self.config().await {
            return config.default_namespace;
        }
        let mut view = tokio::process::Command::from(self.kubectl());
        view.args(["config", "view", "--minify", "--output=jsonpath={..context.namespace}"]);
        let named = view.output().await.map(|output| output.stdout).unwrap_or_default();
        let named = String::from_utf8_lossy(&named).trim().to_owned();
        if named.is_empty() { "default".to_owned() } else { named }
    }

    /// Kubectl with every flag but the namespace. It ends when the thread that starts it does.
    pub fn kubectl(&self) -> Command {
        let mut kubectl = Command::new("kubectl");
        if let Some(path) = &self.kubeconfig {
            kubectl.arg("--kubeconfig").arg(path);
        }
        kubectl.args(self.context.iter().map(|context| format!("--context={context}")));
        kubectl.args(&self.other_flags);
        let stream = || if self.interactive { Stdio::inherit() } else { Stdio::null() };
        kubectl.stdin(stream()).stderr(stream());
        let end_with_parent = || set_pdeathsig(Signal::SIGTERM).map_err(io::Error::from);
        #[expect(unsafe_code, reason = "the standard library cannot set a parent-death signal")]
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe {
            kubectl.pre_exec(end_with_parent)
        };
        kubectl
    }

    fn names_a_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some() || !self.other_flags.is_empty()
    }

    #[expect(clippy::disallowed_methods, reason = "kube reads the same files on this thread")]
    fn has_kubeconfig(&self) -> bool {
        let listed = env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
        match (&self.kubeconfig, listed) {
            (Some(path), _) => path.exists(),
            (None, Some(list)) => env::split_paths(&list).any(|path| path.exists()),
            (None, None) => env::home_dir().is_some_and(|home| home.join(".kube/config").exists()),
        }
    }
}
