//! Keeps the cluster's CloudFormation stack in step with what `spotfall_core::foundation` renders.

use std::collections::BTreeMap;

use serde_json::json;
use spotfall_core::foundation::{
    CLUSTER_ROLE, NodeRole, Progress, REFUSED_SPEC_ALARM, Surroundings, mount_subnets, render,
};
use spotfall_core::names::fingerprint;
use spotfall_core::spec::Finding;

use super::preflight::Site;
use super::report::Step;
use super::{Halt, Run};
use crate::ports::{Cluster, Stack, StackState};

/// A fingerprint of the template and tags that the stack was last given.
const CONTENT_TAG: &str = "spotfall:content";
const SUBJECT: &str = "foundation";
const ROLLBACK: &str = "foundation rollback";
const NO_ROOM_FOR_ALARMS: &str =
    "its roles, buckets and ports leave its CloudFormation template no room for the cluster's alarms; remove some";
const HOLDS_THE_CLUSTERS_ROLE: &str = "the foundation is left as it is, since an adopted cluster's has no roles, and this \
    cluster runs as one of them; put the tag spotfall:created-by back and set create_cluster to true, or destroy";

pub(super) struct BuiltFoundation {
    stack_name: String,
    pub outputs: BTreeMap<String, String>,
}

impl BuiltFoundation {
    /// An output that is not there yet comes with the update that is under way.
    pub fn output(&self, name: &str) -> Result<String, Halt> {
        self.outputs.get(name).cloned().ok_or_else(|| Halt::FoundationBusy { stack: self.stack_name.clone() })
    }
}

impl Run<'_> {
    /// Once the stack exists, an update of it holds up only the steps that need what it adds.
    pub(super) async fn ensure_foundation(
        &mut self,
        site: &Site,
        cluster: Option<&Cluster>,
    ) -> Result<BuiltFoundation, Halt> {
        let (stacks, deployment) = (self.ports.stacks, self.ports.context.deployment);
        let inventory = &self.inventory.value;
        let issuer =
            cluster.filter(|cluster| cluster.status != "CREATING").and_then(|cluster| cluster.oidc_issuer.as_deref());
        let emr_namespace = inventory.emr_namespace.as_deref();
        let around = Surroundings {
            deployment: &deployment.name,
            region: &deployment.region,
            permissions_boundary: Some(&self.ports.settings.permissions_boundary),
            vpc_id: Some(&site.vpc_id),
            function_security_groups: if site.functions_in_vpc { &deployment.security_groups } else { &[] },
            pools: &inventory.pools,
            fleets: inventory.fleets.as_ref(),
            node_roles: &[],
            mount_subnets: &[],
            alarms: Some(&self.ports.settings.alarms),
            progress: issuer
                .map_or(Progress::NoCluster, |oidc_issuer| Progress::Cluster { oidc_issuer, emr_namespace }),
        };
        let found = self.own_stack(&around.stack_name(self.store.cluster)).await?;
        let is_there = |role: &NodeRole| found.as_ref().is_some_and(|stack| stack.outputs.contains_key(role.output()));
        let node_roles = &Vec::from_iter(NodeRole::OWN.into_iter().filter(is_there));
        let subnets = mount_subnets(site.ground(self.now()).network, found.as_ref().map(|stack| &stack.outputs));
        let foundation = render(self.spec, Surroundings { node_roles, mount_subnets: &subnets, ..around });
        if !foundation.has_alarms() {
            self.report.warnings.push(NO_ROOM_FOR_ALARMS.to_owned());
        }
        let has_alarms = found.as_ref().is_some_and(|stack| stack.outputs.contains_key(REFUSED_SPEC_ALARM));
        self.record(|inventory| inventory.has_alarms = has_alarms).await?;
        let name = || foundation.stack_name.clone();
        let busy = Halt::FoundationBusy { stack: name() };
        let content = fingerprint(&[&foundation.template.to_string(), &json!(self.tags).to_string()]);
        let mut tags = self.tags.clone();
        tags.insert(CONTENT_TAG.to_owned(), content.clone());

        let Some(stack) = found else {
            self.may_attempt(SUBJECT, &content, false).await?;
            stacks.create(&foundation, &tags).await?;
            return Err(busy);
        };
        let rolled_back = matches!(stack.state, StackState::RolledBack(_));
        let update = match stack.state {
            StackState::CreateFailed(cause) => {
                // It stays for a while, so that its events can be read.
                if self.may_attempt(SUBJECT, &content, true).await? {
                    stacks.delete(&foundation.stack_name).await?;
                }
                return Err(Halt::FoundationFailed { stack: name(), cause });
            }
            StackState::Busy => Err(busy),
            StackState::Ready | StackState::RolledBack(_) if stack.tags.get(CONTENT_TAG) == Some(&content) => Ok(()),
            // Its owner has taken over a cluster that Spotfall created.
            StackState::Ready | StackState::RolledBack(_)
                if !self.spec.create_cluster && stack.outputs.contains_key(CLUSTER_ROLE) =>
            {
                let message = HOLDS_THE_CLUSTERS_ROLE.to_owned();
                Err(Halt::CannotChange(Finding { path: "create_cluster".to_owned(), message }))
            }
            StackState::Ready | StackState::RolledBack(_)
                if self.may_attempt(SUBJECT, &content, rolled_back).await? =>
            {
                stacks.update(&foundation, &tags).await.map_err(Halt::from).and(Err(busy))
            }
            StackState::RollbackFailed(_) if self.may_attempt(ROLLBACK, &content, true).await? => {
                stacks.continue_rollback(&foundation.stack_name).await.map_err(Halt::from).and(Err(busy))
            }
            StackState::Stuck(cause) | StackState::RolledBack(cause) | StackState::RollbackFailed(cause) => {
                Err(Halt::FoundationFailed { stack: name(), cause })
            }
            StackState::Ready => Err(busy),
        };
        // A cluster must not be created from outputs that are about to change.
        if stack.outputs.is_empty() || cluster.is_none() {
            update.clone()?;
        }
        self.report.note(Step::Foundation, update);
        Ok(BuiltFoundation { stack_name: name(), outputs: stack.outputs })
    }

    pub(super) async fn own_stack(&self, name: &str) -> Result<Option<Stack>, Halt> {
        match self.ports.stacks.describe(name).await? {
            Some(stack) if !self.is_ours(&stack.tags) => {
                Err(Halt::NameTaken { what: format!("the CloudFormation stack {name}") })
            }
            found => Ok(found),
        }
    }
}
