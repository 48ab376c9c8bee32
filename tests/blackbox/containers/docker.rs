//! A simulated Docker daemon. Its containers' processes are on the simulated chips while they run.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use npu_hal_mock::{Machine, Process};
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

use crate::node::Node;

pub struct Container {
    /// As `docker inspect` shows it.
    pub details: Value,
    /// The chip on which it has a process.
    pub busy_on: Option<u32>,
    pid: i32,
}

#[derive(Default)]
pub struct Records {
    /// By name.
    pub containers: BTreeMap<&'static str, Container>,
    /// Such as `stop job`.
    pub actions: Vec<String>,
    pub requests: usize,
    /// This action takes effect, and is never answered.
    pub unanswered: Option<&'static str>,
    /// This action fails once.
    pub refused: Option<&'static str>,
    /// The reply to a listing, in place of the true one.
    pub listing: Option<String>,
}

#[derive(Clone)]
struct Daemon {
    records: Arc<Mutex<Records>>,
    machine: Arc<Machine>,
}

pub struct Docker {
    daemon: Daemon,
    server: JoinHandle<()>,
}

fn now() -> Value {
    humantime::format_rfc3339_nanos(SystemTime::now()).to_string().into()
}

impl Container {
    fn set_running(&mut self, running: bool, machine: &Machine) {
        self.details["State"]["Running"] = running.into();
        self.details["State"][if running { "StartedAt" } else { "FinishedAt" }] = now();
        let Some(chip) = self.busy_on else { return };
        let changed = machine.update_chip(chip, |chip| {
            chip.processes.retain(|process| process.pid != self.pid);
            chip.processes.extend(running.then_some(Process {
                pid: self.pid,
                memory_mb: 1,
                busy: true,
            }));
        });
        changed.unwrap();
    }
}

impl Docker {
    /// Listens at Docker's usual path on the node's simulated host.
    pub fn serve(node: &Node) -> Self {
        fs::create_dir_all(node.host_path("/run")).unwrap();
        let listener = UnixListener::bind(node.host_path("/run/docker.sock")).unwrap();
        let machine = Arc::new(Machine::open(node.machine.dir()).unwrap());
        let daemon = Daemon { records: Arc::default(), machine };
        let serving = daemon.clone();
        let answer = move |method: Method, uri: Uri| async move {
            match serving.answer(&method, uri.path()) {
                Some(reply) => reply,
                None => std::future::pending().await,
            }
        };
        let routes = Router::new().fallback(answer);
        let server = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { daemon, server }
    }

    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.daemon.records.lock().unwrap()
    }

    pub fn actions(&self) -> Vec<String> {
        self.records().actions.clone()
    }

    /// Starts a container. One that is busy on a chip has that chip's node, unless `edit` removes it.
    pub fn run(&self, name: &'static str, busy_on: Option<u32>, edit: impl FnOnce(&mut Value)) {
        let id = format!("{:064x}", fastrand::u128(..));
        let pid = 5000 + self.records().containers.len() as i32;
        let process = self.daemon.machine.host_root().join(format!("proc/{pid}"));
        fs::create_dir_all(&process).unwrap();
        fs::write(process.join("cgroup"), format!("0::/system.slice/docker-{id}.scope\n")).unwrap();
        let device = |chip| json!([{"PathOnHost": format!("/dev/davinci{chip}"), "PathInContainer": "/dev/davinci0"}]);
        let mut details = json!({
            "Id": id,
            "Name": format!("/{name}"),
            "State": {"Paused": false, "Pid": pid, "FinishedAt": "0001-01-01T00:00:00Z"},
            "Config": {"Env": null, "Labels": {}},
            "HostConfig": {
                "AutoRemove": false,
                "Privileged": false,
                "RestartPolicy": {"Name": "no"},
                "Devices": busy_on.map(device),
            },
        });
        edit(&mut details);
        let mut container = Container { details, busy_on, pid };
        container.set_running(true, &self.daemon.machine);
        self.records().containers.insert(name, container);
    }

    pub fn remove(&self, name: &str) {
        self.records().containers.remove(name).unwrap().set_running(false, &self.daemon.machine);
    }
}

impl Daemon {
    fn answer(&self, method: &Method, path: &str) -> Option<(StatusCode, String)> {
        let records = &mut *self.records.lock().unwrap();
        records.requests += 1;
        let is_running = |container: &Container| container.details["State"]["Running"] == true;
        let (id, verb) = match path.split('/').collect::<Vec<_>>()[..] {
            ["", "_ping"] => return Some((StatusCode::OK, "OK".to_owned())),
            ["", "containers", "json"] => {
                let running = records.containers.values().filter(|it| is_running(it));
                let listed: Value = running.map(|it| json!({"Id": it.details["Id"]})).collect();
                return Some((
                    StatusCode::OK,
                    records.listing.clone().unwrap_or(listed.to_string()),
                ));
            }
            ["", "containers", id, verb] => (id, verb),
            _ => panic!("{method} {path}"),
        };
        let found = records.containers.iter_mut().find(|(_, it)| it.details["Id"] == id);
        let Some((name, container)) = found else {
            return Some((StatusCode::NOT_FOUND, String::new()));
        };
        if (method, verb) == (&Method::GET, "json") {
            return Some((StatusCode::OK, container.details.to_string()));
        }
        assert!(method == Method::POST && ["start", "stop"].contains(&verb), "{method} {path}");
        let action = format!("{verb} {name}");
        if records.refused.take_if(|refused| *refused == action).is_some() {
            let body = json!({"message": "no such \u{1b}[31mdevice"});
            return Some((StatusCode::INTERNAL_SERVER_ERROR, body.to_string()));
        }
        if is_running(container) == (verb == "start") {
            return Some((StatusCode::NOT_MODIFIED, String::new()));
        }
        container.set_running(verb == "start", &self.machine);
        let is_answered = records.unanswered != Some(&action);
        records.actions.push(action);
        is_answered.then_some((StatusCode::NO_CONTENT, String::new()))
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        self.server.abort();
    }
}
