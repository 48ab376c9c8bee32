//! The file of processes that the library may kill for a reset, which it opens for writing.

use std::fs::File;
use std::path::Path;

use npu_hal::ascend::abi;

use super::reply::Reply;
use crate::spec::Family;

/// Where the library looks from inside a privileged container, in order.
const PATHS: [&str; 2] = ["/host-etc/custom_process.cfg", "/host/etc/custom_process.cfg"];

/// The library does this before an in-band reset and before a pre-reset. A missing file is no error.
pub fn open(family: Family) -> Reply {
    if !matches!(family, Family::A910b | Family::A3) {
        return Ok(());
    }
    let Some(path) = PATHS.iter().find(|path| Path::new(path).exists()) else { return Ok(()) };
    match File::options().read(true).write(true).open(path) {
        Ok(_) => Ok(()),
        Err(_) => Err(abi::FILE_ERROR),
    }
}
