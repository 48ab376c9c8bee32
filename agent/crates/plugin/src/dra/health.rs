//! Streams each device's health to kubelet, which shows it in the status of the pods that use it.

use std::time::Duration;

use npu_agent_engine::clock::unix_time;
use npu_agent_model::{ReportedHealth, Snapshot, printable};
use npu_kubelet::dra_health::dra_resource_health_server::DraResourceHealth;
use npu_kubelet::dra_health::{DeviceHealth, DeviceIdentifier, HealthStatus, Report, WatchRequest};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::device::ClaimableDevice;
use super::driver::Driver;

/// Kubelet treats a report that is 30 s old as unknown health.
const RESEND_INTERVAL: Duration = Duration::from_secs(10);
/// Kubelet allows 1024 bytes.
const MAX_MESSAGE_BYTES: usize = 1000;

/// Controllers end a pod whose device is unhealthy. So a claimed chip that is only withheld from
/// new work is not reported as unhealthy.
fn status(device: ClaimableDevice, snapshot: &Snapshot) -> HealthStatus {
    let chip = device.chip;
    if chip.offered() {
        HealthStatus::Healthy
    } else if chip.must_leave() || device.claim(snapshot).is_none() {
        HealthStatus::Unhealthy
    } else if chip.reported == ReportedHealth::Unknown {
        HealthStatus::Unknown
    } else {
        HealthStatus::Healthy
    }
}

/// The times are left at zero, so that two lists can be compared.
fn health_of_devices(snapshot: &Snapshot, pool: &str) -> Vec<DeviceHealth> {
    let health = |device: ClaimableDevice| {
        let mut message = printable(&device.chip.unfit().unwrap_or_default());
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let identifier =
            DeviceIdentifier { pool_name: pool.to_owned(), device_name: device.name() };
        DeviceHealth {
            device: Some(identifier),
            health: status(device, snapshot).into(),
            last_updated_time: 0,
            message,
        }
    };
    ClaimableDevice::all(snapshot).map(health).collect()
}

impl Driver {
    async fn stream_health(self, reports: &mpsc::Sender<Result<Report, Status>>) {
        let mut snapshots = self.reader.snapshot.clone();
        let mut sent = Vec::new();
        let mut resend_at = Instant::now();
        while let Ok(permit) = reports.reserve().await {
            let mut devices = health_of_devices(&snapshots.borrow_and_update(), &self.node);
            if devices != sent || resend_at <= Instant::now() {
                sent = devices.clone();
                resend_at = Instant::now() + RESEND_INTERVAL;
                let now = unix_time().as_secs().cast_signed();
                for device in &mut devices {
                    device.last_updated_time = now;
                }
                permit.send(Ok(Report { devices }));
            }
            if let Ok(Err(_engine_stopped)) = timeout_at(resend_at, snapshots.changed()).await {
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
                () = driver.stream_health(&reports) => {}
                () = reports.closed() => {}
            }
        });
        Ok(Response::new(stream.into()))
    }
}
