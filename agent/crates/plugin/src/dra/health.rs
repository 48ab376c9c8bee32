//! Streams each device's health to kubelet, which shows it in the status of the pods that use it.

use std::time::Duration;

use npu_kubelet::dra_health::dra_resource_health_server::DraResourceHealth;
use npu_kubelet::dra_health::{DeviceHealth, DeviceIdentifier, HealthStatus, Report, WatchRequest};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::Driver;
use super::unit::{self, Unit};
use npu_agent_engine::clock::unix_time;
use npu_agent_model::{ReportedHealth, Snapshot};

/// Kubelet takes health that is 30 s old for unknown.
const RESEND: Duration = Duration::from_secs(10);
/// Kubelet allows 1024 bytes.
const MAX_MESSAGE: usize = 1000;

/// Controllers end a pod whose device is unhealthy, so a claimed chip that is merely withheld from
/// new work is not.
fn status(unit: Unit, snapshot: &Snapshot) -> HealthStatus {
    match unit.chip {
        chip if chip.offered() => HealthStatus::Healthy,
        chip if chip.must_leave() || unit.claim(snapshot).is_none() => HealthStatus::Unhealthy,
        chip if chip.reported == ReportedHealth::Unknown => HealthStatus::Unknown,
        _ => HealthStatus::Healthy,
    }
}

fn devices(snapshot: &Snapshot, pool: &str) -> Vec<DeviceHealth> {
    let health = |unit: Unit| {
        let mut message = unit.chip.unfit().unwrap_or_default();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        DeviceHealth {
            device: Some(DeviceIdentifier { pool_name: pool.to_owned(), device_name: unit.name() }),
            health: status(unit, snapshot).into(),
            last_updated_time: 0,
            message,
        }
    };
    unit::all(snapshot).map(health).collect()
}

impl Driver {
    async fn stream(self, reports: &mpsc::Sender<Result<Report, Status>>) {
        let mut snapshots = self.reader.snapshot.clone();
        let (mut sent, mut due) = (Vec::new(), Instant::now());
        while let Ok(room) = reports.reserve().await {
            let mut devices = devices(&snapshots.borrow_and_update(), &self.node);
            if devices != sent || due <= Instant::now() {
                (sent, due) = (devices.clone(), Instant::now() + RESEND);
                let now = unix_time().as_secs().cast_signed();
                devices.iter_mut().for_each(|device| device.last_updated_time = now);
                room.send(Ok(Report { devices }));
            }
            if let Ok(Err(_)) = timeout_at(due, snapshots.changed()).await {
                break;
            }
        }
    }
}

#[tonic::async_trait]
impl DraResourceHealth for Driver {
    type NodeWatchResourcesStream = ReceiverStream<Result<Report, Status>>;

    async fn node_watch_resources(
        &self,
        _: Request<WatchRequest>,
    ) -> Result<Response<Self::NodeWatchResourcesStream>, Status> {
        let (reports, stream) = mpsc::channel(1);
        let driver = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = driver.stream(&reports) => {}
                () = reports.closed() => {}
            }
        });
        Ok(Response::new(stream.into()))
    }
}
