//! The harness, and what several tests share. It has no tests.

#[macro_use]
pub mod harness;

pub mod common;
pub mod tools;
