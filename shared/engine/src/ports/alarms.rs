//! CloudWatch.

use std::collections::BTreeMap;

use async_trait::async_trait;

use crate::Outcome;

#[async_trait(?Send)]
pub trait Alarms {
    /// Whether each is firing. Names that CloudWatch does not know are left out.
    async fn firing(&self, names: &[String]) -> Outcome<BTreeMap<String, bool>>;
}
