//! The addresses of the host's interfaces, seen from a pod that has a network of its own.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use tokio::sync::oneshot;

/// Each interface's first address that other hosts can reach, IPv4 before IPv6.
pub async fn read(host_root: &Path) -> Result<BTreeMap<String, IpAddr>> {
    let namespace = host_root.join("proc/1/ns/net");
    let (done, outcome) = oneshot::channel();
    // A thread that ends with this, so that nothing else ever runs in the host's network.
    std::thread::Builder::new().name("host-addresses".to_owned()).spawn(move || {
        let entered = enter(&namespace).context("cannot enter the host's network namespace");
        let _ =
            done.send(entered.and_then(|()| list().context("cannot list the host's interfaces")));
    })?;
    outcome.await?
}

fn enter(namespace: &Path) -> Result<()> {
    let theirs = match File::open(namespace) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    if theirs.metadata()?.ino() != fs::metadata("/proc/thread-self/ns/net")?.ino() {
        // SAFETY: it takes an open file, and moves only this thread.
        Errno::result(unsafe { libc::setns(theirs.as_raw_fd(), libc::CLONE_NEWNET) })?;
    }
    Ok(())
}

fn list() -> nix::Result<BTreeMap<String, IpAddr>> {
    let (mut first, mut found) = (std::ptr::null_mut(), BTreeMap::new());
    // SAFETY: it writes one pointer.
    Errno::result(unsafe { libc::getifaddrs(&raw mut first) })?;
    let mut next = first;
    // SAFETY: each entry is valid until the list is freed.
    while let Some(entry) = unsafe { next.as_ref() } {
        // SAFETY: likewise, and a name is never null.
        let (name, address) = unsafe { (CStr::from_ptr(entry.ifa_name), ip(entry.ifa_addr)) };
        if let Some(address) = address.filter(reachable) {
            found.entry(name.to_string_lossy().into_owned()).or_insert(address);
        }
        next = entry.ifa_next;
    }
    // SAFETY: nothing refers to the list any more.
    unsafe { libc::freeifaddrs(first) };
    Ok(found)
}

/// # Safety
/// `address` must be null, or the struct that its family names.
unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

fn reachable(address: &IpAddr) -> bool {
    match address {
        _ if address.is_loopback() => false,
        IpAddr::V4(v4) => !v4.is_link_local(),
        IpAddr::V6(v6) => !v6.is_unicast_link_local(),
    }
}
