//! The manual: its recipes work as they are written, and it has no gap or dead link.

mod first_vm;
mod page;
pub mod reader;
mod recipes;
mod reference;
mod tenants;
