//! Readers of users' files, which the command shares with the benchmarks.
//!
//! Internal to Spotfall. Nothing here is a public interface, and any release may change it.

pub mod demand;
pub mod input;
pub mod spot_trace;
