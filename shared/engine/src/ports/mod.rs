//! The outside world, as the engine needs it. A port translates; it does not decide.

mod alarms;
mod compute;
mod control_plane;
mod kubernetes;
mod monitoring;
mod storage;

use std::pin::{Pin, pin};
use std::time::Duration;

pub use alarms::Alarms;
pub use compute::{
    AutoScaling, Ec2, INSTANCES_PER_TERMINATE, Image, Joining, LaunchTemplate, Prices, RunningInstance, Subnet,
    time_of_transition,
};
pub use control_plane::{
    Access, AddonRequest, AddonStatus, Cluster, ClusterChange, ClusterConfig, Eks, InstalledAddon, NewCluster,
    NewNodeGroup, NodeGroup, NodeGroupStatus, Stack, StackState, Stacks, ZonalShifts,
};
use futures::future::{Either, select};
pub use kubernetes::{Connector, DaemonSet, Deployment, Endpoint, Eviction, Kubernetes, OWN_MANAGER, Tokens};
pub use monitoring::{EventBus, Metrics};
use spotfall_core::time::Timestamp;
pub use storage::{Expect, Item, Key, Queue, Queues, Specs, Table};

use crate::{Fault, FaultKind, Outcome};

pub type Timer<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

pub trait Clock {
    fn now(&self) -> Timestamp;
    /// For giving up on a slow call. Any other wait is a stored deadline and a delayed message.
    fn after(&self, span: Duration) -> Timer<'_>;
}

impl dyn Clock + '_ {
    /// Gives up on a call that takes longer than `span`. It may still land.
    pub(crate) async fn within<T>(
        &self,
        span: Duration,
        operation: &str,
        call: impl Future<Output = Outcome<T>>,
    ) -> Outcome<T> {
        match select(pin!(call), self.after(span)).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(_) => Err(Fault::new(FaultKind::Unknown, operation, "no answer in time")),
        }
    }
}
