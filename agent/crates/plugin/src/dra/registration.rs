//! Keeps one socket where kubelet's plugin watcher finds it. It carries all three services, so no
//! path has to be the same in our container and on the host.
//!
//! Kubelet connects to every socket that it finds there when it starts, so the agent need not act
//! on its restarts. Each socket has a new name, since kubelet refuses an endpoint that it still knows.

use std::convert::Infallible;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use npu_agent_engine::Backoff;
use npu_agent_model::DRA_DRIVER;
use npu_kubelet::Server;
use npu_kubelet::dra::dra_plugin_server::DraPluginServer;
use npu_kubelet::dra_health::dra_resource_health_server::DraResourceHealthServer;
use npu_kubelet::plugin_registration::registration_server::{Registration, RegistrationServer};
use npu_kubelet::plugin_registration::{
    self as api, InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use thiserror::Error;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::driver::Driver;
use crate::socket_name;

/// Why a socket is of no more use.
#[derive(Debug, Error)]
enum SocketError {
    #[error("cannot make a socket in {}: {error}", directory.display())]
    Bind { directory: PathBuf, error: io::Error },
    #[error("kubelet refused: {0:.300}")]
    Refused(String),
    #[error("our socket was removed")]
    Removed,
}

/// The directory that kubelet's plugin watcher watches.
pub fn registry_directory(kubelet_root: &Path) -> PathBuf {
    kubelet_root.join(api::FOLDER)
}

/// Such as `npu.huawei.com-0badcafe.sock`.
pub fn is_our_socket(name: &str) -> bool {
    socket_name::stem_of(name) == Some(DRA_DRIVER)
}

pub async fn stay_registered(driver: Driver) -> anyhow::Result<Infallible> {
    let directory = registry_directory(&driver.config.kubelet_root);
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    loop {
        remove_dead_sockets(&directory).await;
        let why = serve_socket(&driver, &directory, &mut backoff).await.to_string();
        driver.readiness.send_modify(|readiness| readiness.why_unregistered = Some(why));
        sleep(backoff.next_delay()).await;
    }
}

/// Kubelet would try for ever to connect to the socket of an agent that was killed.
#[expect(
    clippy::disallowed_methods,
    reason = "kubelet cannot call us if its own directory is dead"
)]
async fn remove_dead_sockets(directory: &Path) {
    let Ok(entries) = fs::read_dir(directory) else { return };
    for entry in entries.flatten() {
        if entry.file_name().to_str().is_some_and(is_our_socket)
            && let Err(error) = UnixStream::connect(entry.path()).await
            && error.kind() == ErrorKind::ConnectionRefused
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Serves on a new socket until that fails. A successful registration resets `backoff`.
async fn serve_socket(driver: &Driver, directory: &Path, backoff: &mut Backoff) -> SocketError {
    let (status_sender, mut statuses) = mpsc::channel(1);
    let routes = Routes::new(RegistrationServer::new(RegistrationService(status_sender)))
        .add_service(DraPluginServer::new(driver.clone()))
        .add_service(DraResourceHealthServer::new(driver.clone()));
    let path = directory.join(socket_name::fresh(DRA_DRIVER));
    let server = match Server::bind(path, routes) {
        Ok(server) => server,
        Err(error) => return SocketError::Bind { directory: directory.to_owned(), error },
    };
    while server.is_reachable() {
        match timeout(driver.reader.timing.poll_interval, statuses.recv()).await {
            Ok(Some(RegistrationStatus { plugin_registered: true, .. })) => {
                backoff.reset();
                driver.readiness.send_modify(|readiness| readiness.why_unregistered = None);
                driver.engine.request_pod_listing();
            }
            Ok(Some(refusal)) => return SocketError::Refused(refusal.error),
            Ok(None) => break,
            Err(_elapsed) => {}
        }
    }
    SocketError::Removed
}

/// Passes on what kubelet says about the registration.
struct RegistrationService(mpsc::Sender<RegistrationStatus>);

#[tonic::async_trait]
impl Registration for RegistrationService {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        let services = [npu_kubelet::dra::SERVICE, npu_kubelet::dra_health::SERVICE];
        Ok(Response::new(PluginInfo {
            r#type: api::DRA_PLUGIN.to_owned(),
            name: DRA_DRIVER.to_owned(),
            // Empty means the socket that kubelet has just connected to.
            endpoint: String::new(),
            supported_versions: services.map(str::to_owned).into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let _ = self.0.send(status.into_inner()).await;
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
