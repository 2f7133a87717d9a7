//! Checksums, segmentation and coalescing.

mod coalesce;
pub mod offloads;
