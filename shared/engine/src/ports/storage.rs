//! The tables and the queues.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;
use spotfall_core::time::Timestamp;

use crate::Outcome;

/// The table that users write to. Reads are strongly consistent.
#[async_trait(?Send)]
pub trait Specs {
    async fn read(&self, cluster: &str) -> Outcome<Option<Value>>;
    async fn clusters(&self) -> Outcome<Vec<String>>;
}

#[derive(Debug, Clone, Copy)]
pub struct Key<'a> {
    pub cluster: &'a str,
    pub item: &'a str,
}

#[derive(Debug, Clone)]
pub struct Item {
    pub name: String,
    /// Never repeats, even when an item is deleted and written again.
    pub revision: String,
    /// Shared, as copying items would take a fifth of a simulation's time.
    pub body: Arc<Value>,
}

/// A write's condition. When it does not hold, the write fails with `FaultKind::Conflict`.
#[derive(Debug, Clone, Copy)]
pub enum Expect<'a> {
    Anything,
    Absent,
    Revision(&'a str),
}

/// The state table. Reads are strongly consistent.
#[async_trait(?Send)]
pub trait Table {
    async fn get(&self, key: Key<'_>) -> Outcome<Option<Item>>;
    /// The items whose names start with `prefix.item`.
    async fn list(&self, prefix: Key<'_>) -> Outcome<Vec<Item>>;
    /// Returns the new revision.
    async fn put(
        &self,
        key: Key<'_>,
        body: Value,
        expect: Expect<'_>,
        expires_at: Option<Timestamp>,
    ) -> Outcome<String>;
    async fn delete(&self, key: Key<'_>, expect: Expect<'_>) -> Outcome<()>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    Reconcile,
    Provision,
    DeadLetters,
}

#[async_trait(?Send)]
pub trait Queues {
    async fn send(&self, queue: Queue, body: String, delay: Duration) -> Outcome<()>;
}
