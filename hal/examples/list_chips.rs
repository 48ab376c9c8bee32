//! Loads the driver from its usual path and prints the chips that this process can use.

use npu_hal::ascend::Ascend;
use npu_hal::{Backend, Host};

fn main() -> Result<(), String> {
    let driver = Ascend::open(Host::new("/"), None).map_err(|error| error.to_string())?;
    for slot in driver.list().slots {
        let device = driver.describe(slot).map_err(|error| error.to_string())?;
        println!("{} {}", device.id, device.identity.name);
    }
    Ok(())
}
