//! The engine's ports, on the AWS SDK. SDK types go no further than this crate.
//!
//! Internal to Spotfall. Nothing here is a public interface, and any release may change it.

mod auto_scaling;
mod cloudformation;
mod cloudwatch;
mod dynamodb;
mod ec2;
mod eks;
mod faults;
mod prices;
mod sqs;
mod token;

use std::time::Duration;

pub use auto_scaling::AutoScalingClient;
pub use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
pub use cloudformation::StacksClient;
pub use cloudwatch::AlarmsClient;
pub use dynamodb::{SpecsTable, StateTable};
pub use ec2::Ec2Client;
pub use eks::EksClient;
pub use prices::PricesClient;
pub use sqs::SqsQueues;
pub use token::EksTokens;

/// `call_timeout` bounds a call with all its retries, so that a function ends by itself inside its lease.
pub async fn load_config(call_timeout: Duration) -> SdkConfig {
    let timeouts =
        TimeoutConfig::builder().operation_timeout(call_timeout).operation_attempt_timeout(call_timeout / 2).build();
    let retries = RetryConfig::standard().with_initial_backoff(Duration::from_millis(200));
    aws_config::from_env().timeout_config(timeouts).retry_config(retries).load().await
}

/// Collects the SDK's tag lists, whose keys and values are each optional.
fn collect_tags<'a>(pairs: impl Iterator<Item = (Option<&'a str>, Option<&'a str>)>) -> spotfall_engine::Tags {
    pairs.filter_map(|(key, value)| Some((key?.to_owned(), value.unwrap_or_default().to_owned()))).collect()
}
