//! Passing a descriptor over a Unix socket, as one byte with `SCM_RIGHTS` beside it.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{io, mem, ptr};

use crate::error::{Error, ErrorKind, Result};

/// From Linux 6.5. A socket with `SO_PASSPIDFD` gets such a descriptor with every message.
const SCM_PIDFD: libc::c_int = 4;

/// Aligned as a `cmsghdr` is, with room for the credentials that a socket may be set to receive.
type Control = [usize; 64];

/// Gives `call` a message of one byte, and repeats it while a signal interrupts it.
fn exchange(
    control: &mut Control,
    mut call: impl FnMut(&mut libc::msghdr) -> isize,
) -> io::Result<(usize, libc::msghdr)> {
    let mut byte = 0u8;
    let mut data = libc::iovec {
        iov_base: (&raw mut byte).cast(),
        iov_len: 1,
    };
    loop {
        // SAFETY: the struct holds only integers and raw pointers.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        message.msg_control = control.as_mut_ptr().cast();
        message.msg_controllen = size_of::<Control>() as _;
        match usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result.map(|count| (count, message)),
        }
    }
}

pub(crate) fn send_descriptor(socket: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<()> {
    const SIZE: libc::c_uint = size_of::<RawFd>() as _;
    // SAFETY: the control buffer is aligned, and has room for a header and one descriptor. The
    // kernel reads only what the message points to.
    let sent = exchange(&mut [0; 64], |message| unsafe {
        message.msg_controllen = libc::CMSG_SPACE(SIZE) as _;
        let header = libc::CMSG_FIRSTHDR(message);
        (*header).cmsg_level = libc::SOL_SOCKET;
        (*header).cmsg_type = libc::SCM_RIGHTS;
        (*header).cmsg_len = libc::CMSG_LEN(SIZE) as _;
        ptr::write_unaligned(libc::CMSG_DATA(header).cast(), descriptor.as_raw_fd());
        // Without the flag, a peer that has gone raises `SIGPIPE`.
        libc::sendmsg(socket.as_raw_fd(), message, libc::MSG_NOSIGNAL)
    });
    sent.map(drop)
        .map_err(|error| Error::from_io("sendmsg", error))
}

/// Whatever other descriptors came with the byte are closed.
pub(crate) fn receive_descriptor(socket: BorrowedFd<'_>) -> Result<OwnedFd> {
    let fail = |error| Error::from_io("recvmsg", error);
    let mut control = [0; 64];
    // SAFETY: the kernel writes only the buffers that the message points to, within their sizes.
    let (count, message) = exchange(&mut control, |message| unsafe {
        libc::recvmsg(socket.as_raw_fd(), message, libc::MSG_CMSG_CLOEXEC)
    })
    .map_err(fail)?;
    // SAFETY: the message was just received, and its control buffer is still alive.
    let mut descriptors = unsafe { take_descriptors(&message) };
    match descriptors.len() {
        1 => Ok(descriptors.remove(0)),
        0 if count == 0 => Err(fail(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            "the peer closed the socket before it sent shared memory",
        ))),
        0 if message.msg_flags & libc::MSG_CTRUNC != 0 => Err(fail(io::Error::other(
            "the system dropped the descriptor; this process may be at its limit of open files",
        ))),
        count => {
            let message = format!(
                "the socket's next byte came with {count} descriptors instead of one; \
                 match each `SharedMemory::receive` with one `send`, and read no further ahead"
            );
            Err(Error::new(ErrorKind::InvalidArgument, message))
        }
    }
}

/// # Safety
/// `recvmsg` has filled the message, and nobody has taken its descriptors.
unsafe fn take_descriptors(message: &libc::msghdr) -> Vec<OwnedFd> {
    let mut passed = Vec::new();
    // SAFETY: the kernel wrote whole headers, each followed by as much data as it says, and the
    // descriptors in that data are new.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = next.as_ref() {
            if let (libc::SOL_SOCKET, kind @ (libc::SCM_RIGHTS | SCM_PIDFD)) =
                (header.cmsg_level, header.cmsg_type)
            {
                // The length's type differs between C libraries.
                #[allow(clippy::unnecessary_cast)]
                let bytes = header.cmsg_len as usize - libc::CMSG_LEN(0) as usize;
                let data = libc::CMSG_DATA(next).cast::<RawFd>();
                let numbers = (0..bytes / size_of::<RawFd>()).map(|n| data.add(n).read_unaligned());
                for number in numbers.filter(|&number| number >= 0) {
                    let descriptor = OwnedFd::from_raw_fd(number);
                    passed.extend((kind == libc::SCM_RIGHTS).then_some(descriptor));
                }
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
    }
    passed
}
