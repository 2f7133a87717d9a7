//! Early drop: the classic BPF program with which the kernel discards frames before they reach the
//! TAP's ring. `device` installs it.
//!
//! `tun_net_xmit` runs it in the sender's context, as a frame leaves the qdisc, so it costs the
//! backend nothing.

use std::sync::Arc;

use libc::{
    BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_IMM, BPF_IND, BPF_LEN, BPF_LSH, BPF_MEM, BPF_OR,
};
use libc::{BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_LDX, BPF_RET, BPF_ST, BPF_X};
use libc::{BPF_MISC, c_int, sock_filter};

use crate::packet::{Check, Sampling};

/// The offset of an Ethernet header's type, or of its first VLAN tag.
const TYPE: u32 = 12;
const TAG_LEN: u32 = 4;
/// The scratch words that hold the word at `TYPE` and the length, as a reader would see them.
const TYPE_WORD: u32 = 0;
const LENGTH: u32 = 1;
const TAX: u32 = 0;

/// What the kernel should discard of one pair's frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EarlyDrop {
    /// All that are longer than this, since the guest has stalled with only so much room.
    LongerThan(usize),
    /// A part of some flows.
    Floods(Arc<[Sampling]>),
}

impl EarlyDrop {
    pub const ALL: Self = Self::LongerThan(0);

    pub fn floods(&self) -> &[Sampling] {
        match self {
            Self::LongerThan(_) => &[],
            Self::Floods(floods) => floods,
        }
    }
}

/// `stalled` has the position of a queue among the kernel's, and the longest frame that it takes.
/// The program is empty if there is nothing to discard.
pub fn program(stalled: &[(u32, usize)], floods: &[&Sampling]) -> Vec<sock_filter> {
    let mut program = Vec::new();
    for &(position, longest) in stalled {
        let mut rule = Rule::default();
        rule.load_ancillary(libc::SKF_AD_QUEUE).require(BPF_JEQ, position, true);
        rule.push(BPF_LD | BPF_LEN, 0).require(BPF_JGT, longest.try_into().unwrap_or(!0), true);
        program.extend(rule.drop_frame());
    }
    if !floods.is_empty() {
        program.extend(restore_tag());
    }
    program.extend(floods.iter().flat_map(|flood| sample(flood)));
    if !program.is_empty() {
        program.push(instruction(BPF_RET, u32::MAX));
    }
    program
}

/// The kernel may carry a frame's first VLAN tag beside it, and puts it in when the frame is read.
/// This fills the scratch words, and sets X to the bytes that are not missing.
fn restore_tag() -> Vec<sock_filter> {
    let mut beside = Rule::default();
    beside.load_ancillary(libc::SKF_AD_VLAN_TAG_PRESENT).require(BPF_JEQ, 0, false);
    beside.load_ancillary(libc::SKF_AD_VLAN_TPID).push(BPF_ALU | BPF_LSH, 16);
    beside.push(BPF_MISC | TAX, 0).load_ancillary(libc::SKF_AD_VLAN_TAG);
    beside.push(BPF_ALU | BPF_OR | BPF_X, 0).push(BPF_ST, TYPE_WORD);
    beside.push(BPF_LD | BPF_LEN, 0).push(BPF_ALU | BPF_ADD, TAG_LEN).push(BPF_ST, LENGTH);
    beside.push(BPF_LDX | BPF_IMM, 0);

    let inside = [
        // A load beyond the frame would drop it.
        instruction(BPF_LD | BPF_LEN, 0),
        sock_filter { jt: 1, ..instruction(BPF_JMP | BPF_JGE, TYPE + 4) },
        instruction(BPF_RET, u32::MAX),
        instruction(BPF_ST, LENGTH),
        instruction(BPF_LD | BPF_ABS, TYPE),
        instruction(BPF_ST, TYPE_WORD),
        instruction(BPF_LDX | BPF_IMM, TAG_LEN),
    ];
    [&inside[..], &beside.finish()].concat()
}

fn sample(Sampling { signature, keep }: &Sampling) -> Vec<sock_filter> {
    let mut rule = Rule::default();
    rule.push(BPF_LD | BPF_MEM, LENGTH).require(BPF_JGE, *signature.lens.start(), true);
    rule.require(BPF_JGT, *signature.lens.end(), false);
    for &Check { offset, mask, value, equal } in &signature.checks {
        match offset {
            ..TYPE => rule.push(BPF_LD | BPF_ABS, offset),
            TYPE => rule.push(BPF_LD | BPF_MEM, TYPE_WORD),
            _ => rule.push(BPF_LD | BPF_IND, offset - TAG_LEN),
        };
        if mask != !0 {
            rule.push(BPF_ALU | BPF_AND, mask);
        }
        rule.require(BPF_JEQ, value, equal);
    }
    rule.load_ancillary(libc::SKF_AD_RANDOM).push(BPF_ALU | BPF_AND, Sampling::ALL - 1);
    rule.require(BPF_JGE, *keep, true);
    rule.drop_frame()
}

/// Instructions that run until one of their requirements is not met.
#[derive(Default)]
struct Rule {
    /// A jump comes with the outcome on which the rule goes on.
    steps: Vec<(sock_filter, Option<bool>)>,
}

impl Rule {
    fn push(&mut self, code: u32, k: u32) -> &mut Self {
        self.steps.push((instruction(code, k), None));
        self
    }

    fn load_ancillary(&mut self, what: c_int) -> &mut Self {
        self.push(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + what).cast_unsigned())
    }

    fn require(&mut self, comparison: u32, k: u32, outcome: bool) {
        self.steps.push((instruction(BPF_JMP | comparison, k), Some(outcome)));
    }

    fn drop_frame(mut self) -> Vec<sock_filter> {
        self.push(BPF_RET, 0);
        self.finish()
    }

    /// A rule that is too long to jump over is left out.
    fn finish(self) -> Vec<sock_filter> {
        let Ok(len) = u8::try_from(self.steps.len()) else { return Vec::new() };
        let link = |((step, outcome), rest)| match outcome {
            None => step,
            Some(true) => sock_filter { jf: rest, ..step },
            Some(false) => sock_filter { jt: rest, ..step },
        };
        self.steps.into_iter().zip((0..len).rev()).map(link).collect()
    }
}

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code.try_into().expect("an opcode has 8 bits"), jt: 0, jf: 0, k }
}
