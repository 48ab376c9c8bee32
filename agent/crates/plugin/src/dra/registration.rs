//! Keeps one socket where kubelet's plugin watcher finds it. It carries all three services, so no
//! path has to be the same in our container and on the host.
//!
//! Kubelet dials whatever it finds there when it starts, so its restarts need nothing of us. Each
//! socket has a fresh name, since kubelet refuses an endpoint that it still knows.

use std::convert::Infallible;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use npu_kubelet::Server;
use npu_kubelet::dra::dra_plugin_server::DraPluginServer;
use npu_kubelet::dra_health::dra_resource_health_server::DraResourceHealthServer;
use npu_kubelet::plugin_registration::registration_server::{Registration, RegistrationServer};
use npu_kubelet::plugin_registration::{
    self as api, InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::{DRIVER, Driver};
use npu_agent_engine::Backoff;
use crate::config::Settings;
use crate::socket_name;

pub fn folder(settings: &Settings) -> PathBuf {
    settings.kubelet_root.join(api::FOLDER)
}

/// Such as `npu.huawei.com-0badcafe.sock`.
pub fn is_our_socket(name: &str) -> bool {
    socket_name::stem_of(name) == Some(DRIVER)
}

pub(super) async fn maintain(driver: Driver) -> anyhow::Result<Infallible> {
    let folder = folder(&driver.settings);
    let mut delays = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    loop {
        remove_dead_sockets(&folder).await;
        let why = offer(&driver, &folder, &mut delays).await;
        driver.progress.send_modify(|it| it.registered = Err(why));
        sleep(delays.next_delay()).await;
    }
}

/// Kubelet would dial a killed agent's socket for ever.
async fn remove_dead_sockets(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_our_socket)
            && let Err(error) = UnixStream::connect(entry.path()).await
            && error.kind() == ErrorKind::ConnectionRefused
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Serves for as long as that is of use, and says why it no longer is.
async fn offer(driver: &Driver, folder: &Path, delays: &mut Backoff) -> String {
    let (told, mut statuses) = mpsc::channel(1);
    let routes = Routes::new(RegistrationServer::new(Registrar(told)))
        .add_service(DraPluginServer::new(driver.clone()))
        .add_service(DraResourceHealthServer::new(driver.clone()));
    let path = folder.join(socket_name::fresh(DRIVER));
    let server = match Server::bind(path, routes) {
        Ok(server) => server,
        Err(error) => return format!("cannot make a socket in {}: {error}", folder.display()),
    };
    while server.is_reachable() {
        match timeout(driver.settings.poll_interval, statuses.recv()).await {
            Ok(Some(RegistrationStatus { plugin_registered: true, .. })) => {
                delays.reset();
                driver.progress.send_modify(|it| it.registered = Ok(()));
                driver.reader.pods_changed.notify_one();
            }
            Ok(Some(refusal)) => return format!("kubelet refused: {:.300}", refusal.error),
            Ok(None) => break,
            Err(_) => {}
        }
    }
    "our socket was removed".to_owned()
}

struct Registrar(mpsc::Sender<RegistrationStatus>);

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        let services = [npu_kubelet::dra::SERVICE, npu_kubelet::dra_health::SERVICE];
        Ok(Response::new(PluginInfo {
            r#type: api::DRA_PLUGIN.to_owned(),
            name: DRIVER.to_owned(),
            // The socket that it has dialled.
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
