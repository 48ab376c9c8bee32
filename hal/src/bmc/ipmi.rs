//! Linux's IPMI device, as `linux/ipmi.h` declares it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_short, c_uint};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const SYSTEM_INTERFACE: c_int = 0x0c;
const BMC_CHANNEL: c_short = 0xf;
const RESPONSE: c_int = 1;
/// `IPMI_MAX_MSG_LENGTH`.
const MAX_MESSAGE_BYTES: usize = 272;
/// `sizeof(struct ipmi_addr)`, which has room for any kind of sender.
const MAX_ADDRESS_BYTES: usize = 40;
/// `IPMI_IOC_MAGIC`.
const IOCTL_GROUP: u8 = b'i';
const SEND_COMMAND: u8 = 13;
const RECEIVE_MESSAGE: u8 = 12;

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

// The header declares this one with `_IOR`, although the kernel writes nothing back.
nix::ioctl_read!(send_command, IOCTL_GROUP, SEND_COMMAND, Request);
nix::ioctl_readwrite!(receive_message, IOCTL_GROUP, RECEIVE_MESSAGE, Received);

// tests/ipmi_device.c checks the same numbers against the header.
#[cfg(target_pointer_width = "64")]
const _: () = {
    let send = nix::request_code_read!(IOCTL_GROUP, SEND_COMMAND, size_of::<Request>());
    let receive = nix::request_code_readwrite!(IOCTL_GROUP, RECEIVE_MESSAGE, size_of::<Received>());
    assert!(send as u32 == 0x8028_690d && receive as u32 == 0xc030_690c);
    assert!(size_of::<Address>() == 8 && offset_of!(Message, data) == 8);
    assert!(offset_of!(Request, id) == 16 && offset_of!(Request, message) == 24);
    assert!(offset_of!(Received, id) == 24 && offset_of!(Received, message) == 32);
};

fn retry_if_interrupted(mut call: impl FnMut() -> nix::Result<c_int>) -> io::Result<()> {
    loop {
        match call() {
            Ok(_) => return Ok(()),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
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
        let mut request = Request {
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
        retry_if_interrupted(|| unsafe { send_command(file, &raw mut request) })?;
        loop {
            if let Some(response) = self.receive()? {
                return Ok(response);
            }
        }
    }

    /// Receives the next message, and discards it unless it answers the latest request.
    fn receive(&self) -> io::Result<Option<Vec<u8>>> {
        let mut readable = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
        retry_if_interrupted(|| poll(&mut readable, PollTimeout::NONE))?;
        let mut sender = [0; MAX_ADDRESS_BYTES];
        let mut data = vec![0; MAX_MESSAGE_BYTES];
        let length = MAX_MESSAGE_BYTES as u16;
        let mut received = Received {
            kind: 0,
            address: sender.as_mut_ptr(),
            address_length: MAX_ADDRESS_BYTES as c_uint,
            id: 0,
            message: Message { function: 0, command: 0, length, data: data.as_mut_ptr() },
        };
        let file = self.file.as_raw_fd();
        // SAFETY: both buffers have the stated lengths, and the kernel keeps neither.
        retry_if_interrupted(|| unsafe { receive_message(file, &raw mut received) })?;
        data.truncate(received.message.length.into());
        Ok((received.kind == RESPONSE && received.id == self.last_id).then_some(data))
    }
}
