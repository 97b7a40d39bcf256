//! From Kubernetes objects, live or in manifests, to the little that the planner needs of them.
//!
//! Internal to Spotfall. Nothing here is a public interface, and any release may change it.

mod controllers;
mod gangs;
mod manifests;
mod neighbours;
mod objects;
mod pods;
mod requirements;

pub use manifests::Manifests;
pub use objects::{Volume, budget, daemon_set, deployment, node, volume};
pub use pods::{ClaimingPod, is_unschedulable, pod, with_volumes};
