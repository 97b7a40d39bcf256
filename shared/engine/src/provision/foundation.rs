//! Keeps the cluster's CloudFormation stack in step with what `spotfall_core::foundation` renders.

use spotfall_core::foundation::{NODE_ROLE_OUTPUT, render};
use spotfall_core::names::fingerprint;

use super::{Halt, Run};
use crate::ports::StackState;

/// A fingerprint of the template and tags that the stack was last given.
const CONTENT_TAG: &str = "spotfall:content";

impl Run<'_> {
    /// Returns the node role's ARN.
    pub(super) async fn ensure_foundation(&self) -> Result<String, Halt> {
        let (stacks, deployment) = (self.ports.stacks, self.ports.context.deployment);
        let foundation = render(&deployment.name, &deployment.region, self.store.cluster);
        let name = || foundation.stack_name.clone();
        let content = fingerprint(&[&foundation.template.to_string(), &serde_json::json!(self.tags).to_string()]);
        let mut tags = self.tags.clone();
        tags.insert(CONTENT_TAG.to_owned(), content.clone());

        let Some(mut stack) = stacks.describe(&foundation.stack_name).await? else {
            stacks.create(&foundation, &tags).await?;
            return Err(Halt::FoundationBusy { stack: name() });
        };
        if !self.is_ours(&stack.tags) {
            return Err(Halt::NameTaken { what: format!("the CloudFormation stack {}", name()) });
        }
        match stack.state {
            StackState::Busy => Err(Halt::FoundationBusy { stack: name() }),
            StackState::Stuck(cause) => Err(Halt::FoundationFailed { stack: name(), cause }),
            StackState::CreateFailed(cause) => {
                stacks.delete(&foundation.stack_name).await?;
                Err(Halt::FoundationFailed { stack: name(), cause })
            }
            StackState::Ready => {
                // The node role is there whatever becomes of an update, so the pools need not wait for one.
                if stack.tags.get(CONTENT_TAG) != Some(&content) {
                    stacks.update(&foundation, &tags).await?;
                }
                stack.outputs.remove(NODE_ROLE_OUTPUT).ok_or_else(|| Halt::FoundationFailed {
                    stack: name(),
                    cause: format!("without its {NODE_ROLE_OUTPUT} output"),
                })
            }
        }
    }
}
