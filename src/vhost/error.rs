//! What can go wrong with a connection, and what that costs.

use std::io;

/// The front end broke the protocol. That costs its connection.
#[derive(Debug, thiserror::Error)]
pub enum ProtocolError {
    #[error(
        "there is no ring {ring}, since the backend has {pairs} queue pair(s); start it with as many --queue-pairs as the VM's card has queues"
    )]
    NoSuchRing { ring: u32, pairs: usize },
    #[error("its size, its contents or its number of descriptors is wrong")]
    Malformed,
    #[error("ring size {0} is not a power of two up to 32768")]
    RingSize(u32),
    #[error("ring base {0} is not a 16-bit index")]
    RingBase(u32),
    #[error("a ring is misaligned")]
    RingAlignment,
    #[error("a ring without a kick descriptor would have to be polled, which is not supported")]
    NoKick,
    #[error("the descriptor is not an eventfd")]
    NotEventFd,
    #[error("the descriptor is not an eventfd, a pipe or a socket")]
    NotNotifier,
    #[error("cannot keep its descriptor: {0}")]
    Descriptor(io::Error),
    #[error("feature bits {0:#x} were not offered")]
    Features(u64),
    #[error("a region of {size} bytes at offset {offset} is larger than its file of {file} bytes")]
    RegionBeyondFile { offset: u64, size: u64, file: u64 },
    #[error("cannot map a region: {0}")]
    Map(String),
    #[error("memory regions overlap, or overflow the address space")]
    RegionLayout,
    #[error("there are more than {0} memory regions")]
    TooManyRegions(u16),
    #[error("{0} is not a valid value")]
    Value(u64),
    #[error("it comes out of turn in a post-copy migration, or that was not offered")]
    OutOfTurn,
    #[error(
        "userfaultfd failed: {0}; post-copy needs memory on tmpfs or hugetlbfs, such as a memfd"
    )]
    Userfault(io::Error),
    #[error("this guest is in a post-copy migration, and the backend cannot use userfaultfd")]
    NoUserfault,
    #[error("cannot read whether this guest is in a post-copy migration: {0}")]
    Marker(io::Error),
    #[error("it is not supported")]
    Unsupported,
}

/// The backend cannot go on, which only the failure of a worker brings about.
pub type Fatal = crate::worker::Error;

impl From<ProtocolError> for vhost::vhost_user::Error {
    fn from(error: ProtocolError) -> Self {
        Self::ReqHandlerError(io::Error::other(error))
    }
}
