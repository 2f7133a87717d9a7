//! A mistake in how a VM was started, which only the running backend sees. The log and `check`
//! name it in the same words.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Mistake {
    TooManyPairs,
    CardInUse,
    MemoryNotShared,
}

impl Mistake {
    pub fn cause(self) -> &'static str {
        match self {
            Self::TooManyPairs => "the VM's card has more queue pairs than the backend",
            Self::CardInUse => "a second VM has connected to a card that is in use, and waits",
            Self::MemoryNotShared => "the guest's memory is not shared with the backend",
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::TooManyPairs => {
                "start the backend with as many --queue-pairs as the VM's card has queues"
            }
            Self::CardInUse => {
                "give the second VM a backend and a socket of its own, or end the first VM"
            }
            Self::MemoryNotShared => {
                "start QEMU with -object memory-backend-memfd,id=mem,size=SIZE,share=on \
                 -machine memory-backend=mem; if it has that, and over 8 regions of memory, start \
                 the backend with --memory-regions 512"
            }
        }
    }
}

impl Display for Mistake {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{}; fix: {}", self.cause(), self.fix())
    }
}
