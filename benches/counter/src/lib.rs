//! A plugin for QEMU 10 that counts the instructions of each translation block, exactly, and without
//! the guest's kernel knowing. Its one argument is `output=FILE`.
//!
//! The guest steers it by calling the addresses of [`Mark`]. It has one CPU, so QEMU makes all calls
//! from one thread. QEMU's `include/qemu/qemu-plugin.h` has the interface.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use compare::profile::{BlockCount, Mark};

type OnTranslation = extern "C" fn(plugin: u64, block: *mut c_void);
type OnRun = extern "C" fn(cpu: c_uint, block: &'static Block);
const QEMU_PLUGIN_CB_NO_REGS: c_int = 0;

unsafe extern "C" {
    safe fn qemu_plugin_register_vcpu_tb_trans_cb(plugin: u64, callback: OnTranslation);
    fn qemu_plugin_register_vcpu_tb_exec_cb(
        block: *mut c_void,
        callback: OnRun,
        flags: c_int,
        data: &'static Block,
    );
    fn qemu_plugin_tb_vaddr(block: *const c_void) -> u64;
    fn qemu_plugin_tb_n_insns(block: *const c_void) -> usize;
}

/// A run of instructions without a jump, so all of one function.
#[repr(C)]
struct Block {
    address: u64,
    instructions: u64,
    /// By the last mark: the sender's, the reader's, and the rest.
    runs: [AtomicU64; 3],
}

static BLOCKS: Mutex<Vec<&'static Block>> = Mutex::new(Vec::new());
static LAST_MARK: AtomicUsize = AtomicUsize::new(Mark::Pause as usize);
static OUTPUT: OnceLock<File> = OnceLock::new();

/// The version of the interface.
#[unsafe(no_mangle)]
pub static qemu_plugin_version: c_int = 4;

/// QEMU calls this once, and fails to start unless it returns 0.
///
/// # Safety
///
/// `arguments` must point to `count` C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qemu_plugin_install(
    plugin: u64,
    _qemu: *const c_void,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    if count != 1 {
        return 1;
    }
    // SAFETY: there is one argument, and the caller vouches for it.
    let argument = unsafe { CStr::from_ptr(*arguments) }.to_string_lossy();
    let Some(Ok(output)) = argument.strip_prefix("output=").map(File::create) else { return 1 };
    OUTPUT.get_or_init(|| output);
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
    0
}

extern "C" fn on_translation(_plugin: u64, translated: *mut c_void) {
    // SAFETY: QEMU's block is valid during this callback.
    let (address, instructions) =
        unsafe { (qemu_plugin_tb_vaddr(translated), qemu_plugin_tb_n_insns(translated) as u64) };
    let block = &*Box::leak(Box::new(Block { address, instructions, runs: Default::default() }));
    BLOCKS.lock().unwrap().push(block);
    let callback = if Mark::at(address).is_some() { on_mark } else { on_run };
    // SAFETY: as above. QEMU only hands our block back to the callback.
    unsafe {
        qemu_plugin_register_vcpu_tb_exec_cb(translated, callback, QEMU_PLUGIN_CB_NO_REGS, block);
    }
}

extern "C" fn on_run(_cpu: c_uint, block: &'static Block) {
    let runs = &block.runs[LAST_MARK.load(Relaxed)];
    runs.store(runs.load(Relaxed) + 1, Relaxed);
}

extern "C" fn on_mark(_cpu: c_uint, block: &'static Block) {
    match Mark::at(block.address) {
        Some(Mark::Discard) => _ = take_counts(),
        Some(Mark::Write) => {
            let line = serde_json::to_string(&take_counts()).unwrap();
            writeln!(OUTPUT.get().unwrap(), "{line}").unwrap();
        }
        Some(mark) => LAST_MARK.store(mark as usize, Relaxed),
        None => {}
    }
}

fn take_counts() -> Vec<BlockCount> {
    let count = |block: &&Block| {
        let [sender, reader] = [Mark::Sender, Mark::Reader]
            .map(|mark| block.runs[mark as usize].swap(0, Relaxed) * block.instructions);
        (sender + reader > 0).then_some(BlockCount { address: block.address, sender, reader })
    };
    BLOCKS.lock().unwrap().iter().filter_map(count).collect()
}
