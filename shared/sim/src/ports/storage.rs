use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;
use spotfall_core::time::Timestamp;
use spotfall_engine::Outcome;
use spotfall_engine::ports::{Expect, Item, Key, Queue, Queues, Specs, Table};
use spotfall_engine::store::{self, HISTORY_PREFIX, HistoryEntry};

use super::{Connection, Effect};
use crate::payloads::queue_message;
use crate::record::Moment;
use crate::world::Function;

#[async_trait(?Send)]
impl Specs for Connection {
    async fn read(&self, cluster: &str) -> Outcome<Option<Value>> {
        self.read("GetItem", |world| world.specs.get(cluster).cloned()).await
    }

    async fn clusters(&self) -> Outcome<Vec<String>> {
        self.read("Scan", |world| world.specs.keys().cloned().collect()).await
    }
}

#[async_trait(?Send)]
impl Table for Connection {
    async fn get(&self, key: Key<'_>) -> Outcome<Option<Item>> {
        self.read("GetItem", |world| world.state.get(key).cloned()).await
    }

    async fn list(&self, prefix: Key<'_>) -> Outcome<Vec<Item>> {
        self.read("Query", |world| world.state.list(prefix).cloned().collect()).await
    }

    async fn put(
        &self,
        key: Key<'_>,
        body: Value,
        expect: Expect<'_>,
        _expires_at: Option<Timestamp>,
    ) -> Outcome<String> {
        self.call("PutItem", Effect::Bookkeeping, |world| {
            let revision = world.state.put(key, body, expect)?;
            if let Some(item) = world.state.get(key).filter(|_| key.item.starts_with(HISTORY_PREFIX)) {
                let entry: HistoryEntry = store::decode(item)?;
                world
                    .record
                    .timeline
                    .extend(entry.decisions.into_iter().map(|decision| (entry.at, Moment::Spotfall(decision.detail))));
            }
            Ok(revision)
        })
        .await
    }

    async fn delete(&self, key: Key<'_>, expect: Expect<'_>) -> Outcome<()> {
        self.call("DeleteItem", Effect::Bookkeeping, |world| world.state.delete(key, expect)).await
    }
}

#[async_trait(?Send)]
impl Queues for Connection {
    async fn send(&self, queue: Queue, body: String, delay: Duration) -> Outcome<()> {
        self.call("SendMessage", Effect::Bookkeeping, |world| {
            match queue {
                Queue::Reconcile => world.deliver(Function::Reconcile, queue_message(&body), delay),
                Queue::Provision => world.deliver(Function::Provision, queue_message(&body), delay),
                Queue::DeadLetters => world.dead_letters.push(body.into()),
            }
            Ok(())
        })
        .await
    }
}
