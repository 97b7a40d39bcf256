//! Why Spotfall acts and why it waits. Status, history, logs and tests all show these same values.

mod decision;
mod trouble;
mod wait;

pub use decision::{CallOff, Decision, DrainCause, LaunchCause};
pub use trouble::Trouble;
pub use wait::{Blocker, Limit, Subject, Wait, WaitReason};
