//! Linux's IPMI device, as `linux/ipmi.h` declares it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_short, c_uint, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::path::Path;

const SYSTEM_INTERFACE: c_int = 0x0c;
const BMC_CHANNEL: c_short = 0xf;
const RESPONSE: c_int = 1;
/// `IPMI_MAX_MSG_LENGTH`.
const MAX_MESSAGE_BYTES: usize = 272;
/// `sizeof(struct ipmi_addr)`, which has room for any kind of sender.
const MAX_ADDRESS_BYTES: usize = 40;
const POLLIN: c_short = 1;

#[doc(alias = "ipmi_system_interface_addr")]
#[repr(C)]
struct Address {
    kind: c_int,
    channel: c_short,
    lun: u8,
}

#[doc(alias = "ipmi_msg")]
#[repr(C)]
struct Message {
    function: u8,
    command: u8,
    length: u16,
    data: *mut u8,
}

#[doc(alias = "ipmi_req")]
#[repr(C)]
struct Request {
    address: *const Address,
    address_length: c_uint,
    id: c_long,
    message: Message,
}

#[doc(alias = "ipmi_recv")]
#[repr(C)]
struct Received {
    kind: c_int,
    address: *mut u8,
    address_length: c_uint,
    id: c_long,
    message: Message,
}

#[doc(alias = "pollfd")]
#[repr(C)]
struct Wait {
    file: c_int,
    wanted: c_short,
    happened: c_short,
}

/// `_IOC` of `asm-generic/ioctl.h`, which amd64 and arm64 both use.
const fn operation<T>(direction: c_ulong, number: c_ulong) -> c_ulong {
    direction << 30 | (size_of::<T>() as c_ulong) << 16 | (b'i' as c_ulong) << 8 | number
}

const SEND_COMMAND: c_ulong = operation::<Request>(2, 13);
const RECEIVE_MSG: c_ulong = operation::<Received>(3, 12);

// tests/ipmi_device.c holds the header to the same numbers.
#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(SEND_COMMAND == 0x8028_690d && RECEIVE_MSG == 0xc030_690c);
    assert!(size_of::<Address>() == 8 && offset_of!(Message, data) == 8);
    assert!(offset_of!(Request, id) == 16 && offset_of!(Request, message) == 24);
    assert!(offset_of!(Received, id) == 24 && offset_of!(Received, message) == 32);
};

unsafe extern "C" {
    fn ioctl(file: c_int, operation: c_ulong, ...) -> c_int;
    fn poll(waits: *mut Wait, count: c_ulong, milliseconds: c_int) -> c_int;
}

fn retried(mut call: impl FnMut() -> c_int) -> io::Result<()> {
    while call() < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}

pub struct Interface {
    file: File,
    last_id: c_long,
}

impl Interface {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::options().read(true).write(true).open(path)?, last_id: 0 })
    }

    /// `request` is a network function, a command and its data.
    pub fn exchange(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        let [function, command, data @ ..] = request else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        self.last_id = self.last_id.wrapping_add(1);
        let address = Address { kind: SYSTEM_INTERFACE, channel: BMC_CHANNEL, lun: 0 };
        let request = Request {
            address: &raw const address,
            address_length: size_of::<Address>() as c_uint,
            id: self.last_id,
            message: Message {
                function: *function,
                command: *command,
                length: data.len().try_into().map_err(io::Error::other)?,
                data: data.as_ptr().cast_mut(),
            },
        };
        let file = self.file.as_raw_fd();
        // SAFETY: the kernel only copies the request, its address and its data, which outlive the call.
        retried(|| unsafe { ioctl(file, SEND_COMMAND, (&raw const request).cast::<c_void>()) })?;
        loop {
            if let Some(response) = self.receive()? {
                return Ok(response);
            }
        }
    }

    /// The next message, unless it answers something other than the last request.
    fn receive(&self) -> io::Result<Option<Vec<u8>>> {
        let file = self.file.as_raw_fd();
        let mut wait = Wait { file, wanted: POLLIN, happened: 0 };
        // SAFETY: there is one entry.
        retried(|| unsafe { poll(&raw mut wait, 1, -1) })?;
        let (mut sender, mut data) = ([0; MAX_ADDRESS_BYTES], vec![0; MAX_MESSAGE_BYTES]);
        let length = MAX_MESSAGE_BYTES as u16;
        let mut received = Received {
            kind: 0,
            address: sender.as_mut_ptr(),
            address_length: MAX_ADDRESS_BYTES as c_uint,
            id: 0,
            message: Message { function: 0, command: 0, length, data: data.as_mut_ptr() },
        };
        // SAFETY: both buffers have the stated lengths, and the kernel keeps neither.
        retried(|| unsafe { ioctl(file, RECEIVE_MSG, (&raw mut received).cast::<c_void>()) })?;
        data.truncate(received.message.length.into());
        Ok((received.kind == RESPONSE && received.id == self.last_id).then_some(data))
    }
}
