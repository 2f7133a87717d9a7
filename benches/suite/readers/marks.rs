//! Tells QEMU's plugin whose instructions follow. Without the plugin, a mark does nothing.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::sync::Once;

use compare::profile::Mark;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};

const PAGE_SIZE: usize = 4096;
/// x86's `ret`.
const RETURN: u8 = 0xc3;

fn map_returns() {
    let address = NonZeroUsize::new(Mark::PAGE.try_into().unwrap());
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED_NOREPLACE;
    // SAFETY: the mapping replaces none, and nothing else knows of it.
    unsafe {
        let len = PAGE_SIZE.try_into().unwrap();
        let page = mmap_anonymous(address, len, ProtFlags::PROT_WRITE, flags).unwrap();
        page.cast::<u8>().write_bytes(RETURN, PAGE_SIZE);
        mprotect(page, PAGE_SIZE, ProtFlags::PROT_READ | ProtFlags::PROT_EXEC).unwrap();
    }
}

pub fn pass(mark: Mark) {
    static MAPPED: Once = Once::new();
    MAPPED.call_once(map_returns);
    let address = std::ptr::with_exposed_provenance(mark.address().try_into().unwrap());
    // SAFETY: the address is in that page, and so is a function that returns at once.
    unsafe { std::mem::transmute::<*const c_void, extern "C" fn()>(address)() };
}
