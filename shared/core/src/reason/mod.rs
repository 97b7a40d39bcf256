//! Why Spotfall acts and why it waits. Status, history, logs and tests all show these same values.

mod decision;
mod obstacle;
mod trouble;
mod wait;

pub use decision::{CallOff, Decision, DrainCause, LaunchCause, Purpose};
pub use obstacle::{Blocker, Limit};
pub use trouble::Trouble;
pub use wait::{Subject, Wait, WaitReason};
