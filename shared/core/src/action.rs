//! What a plan asks for. Targets are absolute and named, so the executor chooses nothing.

use serde::Serialize;

use crate::kubernetes::Pod;
use crate::units::{InstanceId, PoolName};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Scale {
        pool: PoolName,
        change: PoolChange,
    },
    /// Cordons if asked, and only once that has worked, evicts.
    Drain {
        node: String,
        cordon: bool,
        evict: Vec<PodRef>,
    },
    /// Sends SIGTERM to a pod whose budget refuses eviction, on an instance that is about to end regardless.
    DeletePod {
        node: String,
        pod: PodRef,
    },
    Uncordon {
        node: String,
    },
    /// Ends an instance that outlived its notice. Once detached, nothing else would.
    Reap {
        instance: InstanceId,
    },
    ForgetNotice {
        instance: InstanceId,
    },
}

/// One call on a pool's Auto Scaling group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum PoolChange {
    SetDesired {
        desired: u32,
    },
    /// Always with decrement. The instances keep running.
    Detach {
        instances: Vec<InstanceId>,
    },
    Terminate {
        instance: InstanceId,
        decrement: bool,
    },
    Protect {
        instances: Vec<InstanceId>,
        protected: bool,
    },
    SuspendLaunches,
    ResumeLaunches,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    /// The eviction's precondition: a StatefulSet's next pod has the same name.
    pub uid: String,
}

impl From<&Pod> for PodRef {
    fn from(pod: &Pod) -> PodRef {
        PodRef { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: pod.uid.clone() }
    }
}
