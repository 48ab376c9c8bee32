//! Lists the running containers of pods, with their devices. A container's devices never change, so
//! each is inspected once, and a listing without a new container is one call.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::ContainerRef;
use npu_kubelet::runtime::v1::Container;
use tokio::time::Instant;

use super::connection::{Connection, RuntimeError, Sockets};
use super::cri::Cri;
use super::devices::Devices;
use super::inspect::inspect;

const MAX_CONTAINERS: usize = 1024;
/// Kubernetes' limit for the name of a pod.
const MAX_NAME_BYTES: usize = 253;
/// No further container is inspected after this long. The next listing goes on with the rest.
const INSPECTION_LIMIT: Duration = Duration::from_secs(5);
/// A container that could not be inspected is tried again after this many listings.
const RETRY_LISTINGS: u64 = 6;

pub struct RunningContainer {
    pub id: String,
    pub name: ContainerRef,
    pub devices: Arc<Devices>,
}

pub struct Listing {
    /// The socket that listed the containers.
    pub socket: PathBuf,
    pub containers: Vec<RunningContainer>,
    /// How many more are running, and have failed to be inspected more than once.
    pub unreadable: usize,
}

enum Inspection {
    Done(Arc<Devices>),
    /// `listing` is the number of the listing in which it was last tried.
    Failed {
        listing: u64,
        repeated: bool,
    },
}

/// Connects when it is first used, and again after any failure.
pub struct ContainerLister {
    sockets: Sockets,
    connected: Option<(Cri, Vec<Connection>)>,
    /// By container id.
    inspections: BTreeMap<String, Inspection>,
    listings: u64,
}

impl ContainerLister {
    pub fn new(sockets: Sockets) -> Self {
        Self { sockets, connected: None, inspections: BTreeMap::new(), listings: 0 }
    }

    pub fn disconnect(&mut self) {
        self.connected = None;
    }

    /// `variable` is the one in which a container names its chips to the vendor's runtime.
    pub async fn list(&mut self, variable: &str) -> Result<Listing, RuntimeError> {
        let (mut cri, connections, listed) = self.ask().await?;
        let running: BTreeMap<_, _> =
            listed.into_iter().filter_map(id_and_name).take(MAX_CONTAINERS).collect();
        self.inspections.retain(|id, _| running.contains_key(id));
        self.listings += 1;

        // Without containers this may be the wrong runtime, and after a failure another socket may
        // have been replaced. In both cases the next listing looks for the sockets again.
        let mut stay_connected = !running.is_empty();
        let deadline = Instant::now() + INSPECTION_LIMIT;
        for id in self.due(running.keys()) {
            if Instant::now() > deadline {
                break;
            }
            let inspection = match inspect(&mut cri, &connections, id, variable).await {
                Some(devices) => Inspection::Done(Arc::new(devices)),
                None => {
                    stay_connected = false;
                    let repeated = self.inspections.contains_key(id);
                    Inspection::Failed { listing: self.listings, repeated }
                }
            };
            self.inspections.insert(id.clone(), inspection);
        }
        let listing = self.listing(cri.connection.path.clone(), running);
        self.connected = stay_connected.then_some((cri, connections));
        Ok(listing)
    }

    async fn ask(&mut self) -> Result<(Cri, Vec<Connection>, Vec<Container>), RuntimeError> {
        if let Some((mut cri, connections)) = self.connected.take() {
            return match cri.running_containers().await {
                Ok(listed) => Ok((cri, connections, listed)),
                Err(status) => Err(cri.connection.error(&status)),
            };
        }
        let connections = self.sockets.connect().await?;
        let (cri, listed) = Cri::find(&connections).await?;
        Ok((cri, connections, listed))
    }

    /// The containers to inspect now. New ones come first, so that those which hang cannot keep
    /// them waiting.
    fn due<'a>(&self, running: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
        let (mut new, mut retried) = (Vec::new(), Vec::new());
        for id in running {
            match self.inspections.get(id) {
                None => new.push(id),
                Some(Inspection::Failed { listing, .. })
                    if self.listings - listing >= RETRY_LISTINGS =>
                {
                    retried.push(id);
                }
                Some(_) => {}
            }
        }
        [new, retried].concat()
    }

    fn listing(&self, socket: PathBuf, running: BTreeMap<String, ContainerRef>) -> Listing {
        let mut listing = Listing { socket, containers: Vec::new(), unreadable: 0 };
        for (id, name) in running {
            match self.inspections.get(&id) {
                Some(Inspection::Done(devices)) => {
                    listing.containers.push(RunningContainer {
                        id,
                        name,
                        devices: devices.clone(),
                    });
                }
                Some(Inspection::Failed { repeated: true, .. }) => listing.unreadable += 1,
                _ => {}
            }
        }
        listing
    }
}

/// `None` unless the container has the labels that kubelet gives it, with names that Kubernetes
/// could have given.
fn id_and_name(Container { id, mut labels }: Container) -> Option<(String, ContainerRef)> {
    let mut label = |key: &str| labels.remove(key).filter(|value| is_name(value));
    let name = ContainerRef {
        namespace: label("io.kubernetes.pod.namespace")?,
        pod: label("io.kubernetes.pod.name")?,
        container: label("io.kubernetes.container.name")?,
    };
    is_name(&id).then_some((id, name))
}

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.'))
}
