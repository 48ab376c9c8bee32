//! Requests to the API server, which start no process, and the objects that they return.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::Chips;
use super::testbed::Testbed;
use crate::node::{ASCEND910, embedded};

pub const NODE: &str = "/api/v1/nodes/lab";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const SYSTEM: &str = "/api/v1/namespaces/kube-system";
const API_PATIENCE: Duration = Duration::from_secs(2);

/// The device-info ConfigMap.
pub struct Report {
    pub written: SystemTime,
    pub separated: Chips,
    lists: Value,
}

/// The numbers in a list such as `Ascend910-0,Ascend910-3`.
pub fn numbers(list: &Value) -> Chips {
    let ids = list.as_str().unwrap_or_default().split(',');
    ids.filter_map(|id| id.rsplit_once('-')?.1.parse().ok()).collect()
}

pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

impl Report {
    pub fn list(&self, suffix: &str) -> Chips {
        numbers(&self.lists[format!("{ASCEND910}{suffix}")])
    }

    /// The chips whose jobs Volcano or ClusterD would end.
    pub fn faulty(&self) -> Chips {
        let mild = ["NotHandleFault", "SubHealthFault", "PreSeparateNPU"];
        let faults = embedded(&self.lists[format!("{ASCEND910}-Fault")]);
        let grave = items(&faults)
            .iter()
            .filter(|fault| mild.iter().all(|level| fault["fault_level"] != *level));
        grave.flat_map(|fault| numbers(&fault["npu_name"])).chain(self.list("-Unhealthy")).collect()
    }
}

impl Testbed {
    /// The body of a success. A request that gets none may take effect all the same.
    pub fn request(&self, method: &str, path: &str, body: &str) -> Option<String> {
        let mut stream = UnixStream::connect(self.node.scratch("api.sock")).ok()?;
        stream.set_read_timeout(Some(API_PATIENCE)).unwrap();
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut reply = String::new();
        stream
            .write_all(request.as_bytes())
            .and_then(|()| stream.read_to_string(&mut reply))
            .ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        head.starts_with("HTTP/1.0 2").then(|| body.to_owned())
    }

    pub fn get(&self, path: &str) -> Option<Value> {
        serde_json::from_str(&self.request("GET", path, "")?).ok()
    }

    pub fn report(&self) -> Option<Report> {
        let data = &self.get(&format!("{SYSTEM}/configmaps/mindx-dl-deviceinfo-lab"))?["data"];
        let info = &embedded(&data["DeviceInfoCfg"])["DeviceInfo"];
        let since_epoch = Duration::from_secs(info["UpdateTime"].as_u64().unwrap());
        Some(Report {
            written: SystemTime::UNIX_EPOCH + since_epoch,
            separated: numbers(&data["ManuallySeparateNPU"]),
            lists: info["DeviceList"].clone(),
        })
    }
}
