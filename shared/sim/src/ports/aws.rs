use async_trait::async_trait;
use spotfall_core::action::PoolChange;
use spotfall_core::foundation::{Foundation, NODE_ROLE_OUTPUT};
use spotfall_core::kubernetes::{Labels, Taint};
use spotfall_core::snapshot::{LaunchFailure, ScalingGroup};
use spotfall_core::units::{InstanceId, PoolName};
use spotfall_engine::ports::{
    Access, AutoScaling, Cluster, Ec2, Eks, LaunchTemplate, NewNodeGroup, NodeGroup, RunningInstance, Stack,
    StackState, Stacks, Subnet,
};
use spotfall_engine::{Outcome, Tags};

use super::{Connection, Effect};
use crate::ACCOUNT;

#[async_trait(?Send)]
impl AutoScaling for Connection {
    async fn groups(&self, names: &[String]) -> Outcome<Vec<ScalingGroup>> {
        self.read("DescribeAutoScalingGroups", |world| world.fleet.scaling_groups(names)).await
    }

    async fn recent_failures(&self, group: &str) -> Outcome<Vec<LaunchFailure>> {
        self.read("DescribeScalingActivities", |world| world.fleet.failures(group)).await?
    }

    async fn change(&self, group: &str, change: &PoolChange) -> Outcome<()> {
        self.call("ChangePool", Effect::Infrastructure(Some(change)), |world| world.change_pool(group, change)).await
    }

    async fn add_tags(&self, group: &str, tags: &Tags) -> Outcome<()> {
        self.write("CreateOrUpdateTags", |world| world.fleet.retag_scaling_group(group, tags, &[])).await
    }

    async fn remove_tags(&self, group: &str, keys: &[String]) -> Outcome<()> {
        self.write("DeleteTags", |world| world.fleet.retag_scaling_group(group, &Tags::new(), keys)).await
    }
}

#[async_trait(?Send)]
impl Ec2 for Connection {
    async fn instances(&self, ids: &[InstanceId]) -> Outcome<Vec<RunningInstance>> {
        self.read("DescribeInstances", |world| world.fleet.instances(ids)).await
    }

    async fn terminate(&self, id: &InstanceId) -> Outcome<()> {
        self.write("TerminateInstances", |world| {
            world.fleet.terminate(id);
            Ok(())
        })
        .await
    }

    async fn subnets(&self, ids: &[String]) -> Outcome<Vec<Subnet>> {
        self.read("DescribeSubnets", |world| world.fleet.find_subnets(ids)).await
    }

    async fn offerings(&self, instance_types: &[String]) -> Outcome<Vec<(String, String)>> {
        self.read("DescribeInstanceTypeOfferings", |world| world.fleet.offerings(instance_types)).await
    }

    async fn launch_template_tags(&self, name: &str) -> Outcome<Option<Tags>> {
        self.read("DescribeLaunchTemplates", |world| {
            world.fleet.templates.get(name).map(|template| template.tags.clone())
        })
        .await
    }

    async fn create_launch_template(&self, template: &LaunchTemplate) -> Outcome<()> {
        self.write("CreateLaunchTemplate", |world| world.fleet.create_launch_template(template)).await
    }

    async fn delete_launch_template(&self, name: &str) -> Outcome<()> {
        self.write("DeleteLaunchTemplate", |world| Ok(world.fleet.templates.remove(name))).await.map(drop)
    }
}

#[async_trait(?Send)]
impl Eks for Connection {
    async fn cluster(&self, cluster: &str) -> Outcome<Option<Cluster>> {
        self.read("DescribeCluster", |world| (world.fleet.cluster_name == cluster).then(|| world.fleet.cluster.clone()))
            .await
    }

    /// Access control is not modelled here. The local stack has the real thing.
    async fn grant(&self, _cluster: &str, _role: &str, _access: &Access, _tags: &Tags) -> Outcome<()> {
        self.read("DescribeAccessEntry", |_| ()).await
    }

    async fn node_groups(&self, _cluster: &str, name_prefix: &str) -> Outcome<Vec<NodeGroup>> {
        self.read("ListNodegroups", |world| {
            world
                .fleet
                .groups
                .values()
                .map(|group| &group.node_group)
                .filter(|group| group.name.0.starts_with(name_prefix))
                .cloned()
                .collect()
        })
        .await
    }

    async fn create_node_group(&self, _cluster: &str, group: &NewNodeGroup) -> Outcome<()> {
        self.write("CreateNodegroup", |world| world.fleet.create_node_group(group)).await
    }

    async fn relabel_node_group(
        &self,
        _cluster: &str,
        group: &NodeGroup,
        labels: &Labels,
        taints: &[Taint],
    ) -> Outcome<()> {
        self.write("UpdateNodegroupConfig", |world| world.fleet.relabel_node_group(&group.name, labels, taints)).await
    }

    async fn delete_node_group(&self, _cluster: &str, name: &PoolName) -> Outcome<()> {
        self.write("DeleteNodegroup", |world| world.fleet.delete_node_group(name)).await
    }
}

/// A stack is ready as soon as it is asked for.
#[async_trait(?Send)]
impl Stacks for Connection {
    async fn describe(&self, name: &str) -> Outcome<Option<Stack>> {
        self.read("DescribeStacks", |world| world.stacks.get(name).cloned()).await
    }

    async fn create(&self, foundation: &Foundation, tags: &Tags) -> Outcome<()> {
        let outputs = [(NODE_ROLE_OUTPUT.to_owned(), format!("arn:aws:iam::{ACCOUNT}:role/node"))].into();
        let stack = Stack { state: StackState::Ready, tags: tags.clone(), outputs };
        self.write("CreateStack", |world| Ok(world.stacks.insert(foundation.stack_name.clone(), stack))).await.map(drop)
    }

    async fn update(&self, foundation: &Foundation, tags: &Tags) -> Outcome<()> {
        self.create(foundation, tags).await
    }

    async fn delete(&self, name: &str) -> Outcome<()> {
        self.write("DeleteStack", |world| Ok(world.stacks.remove(name))).await.map(drop)
    }
}
