//! The addresses of the host's interfaces, seen from a pod that has a network of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::SockaddrStorage;
use tokio::sync::oneshot;

/// Each interface's first address that other hosts can reach, IPv4 before IPv6.
pub async fn read(host_root: &Path) -> Result<BTreeMap<String, IpAddr>> {
    let namespace = host_root.join("proc/1/ns/net");
    let (done, outcome) = oneshot::channel();
    // This gets a thread of its own, so that no other code ever runs in the host's namespace.
    std::thread::Builder::new().name("host-addresses".to_owned()).spawn(move || {
        let _ = done.send(list_in(&namespace));
    })?;
    outcome.await?
}

fn list_in(namespace: &Path) -> Result<BTreeMap<String, IpAddr>> {
    enter(namespace).context("cannot enter the host's network namespace")?;
    list().context("cannot list the host's interfaces")
}

fn enter(namespace: &Path) -> Result<()> {
    let target = match File::open(namespace) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    if target.metadata()?.ino() != fs::metadata("/proc/thread-self/ns/net")?.ino() {
        setns(target, CloneFlags::CLONE_NEWNET)?;
    }
    Ok(())
}

fn list() -> nix::Result<BTreeMap<String, IpAddr>> {
    let mut found = BTreeMap::new();
    for entry in getifaddrs()? {
        if let Some(address) = entry.address.as_ref().and_then(ip).filter(reachable) {
            found.entry(entry.interface_name).or_insert(address);
        }
    }
    Ok(found)
}

fn ip(address: &SockaddrStorage) -> Option<IpAddr> {
    if let Some(v4) = address.as_sockaddr_in() {
        return Some(v4.ip().into());
    }
    address.as_sockaddr_in6().map(|v6| v6.ip().into())
}

fn reachable(address: &IpAddr) -> bool {
    match address {
        _ if address.is_loopback() => false,
        IpAddr::V4(v4) => !v4.is_link_local(),
        IpAddr::V6(v6) => !v6.is_unicast_link_local(),
    }
}
