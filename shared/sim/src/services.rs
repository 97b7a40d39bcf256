//! DynamoDB, and the delivery of events and messages to functions.

use std::collections::BTreeMap;

use serde_json::Value;
use spotfall_core::time::Timestamp;
use spotfall_engine::ports::{Expect, Item, Key};
use spotfall_engine::{Fault, FaultKind, Outcome};

use crate::payloads::queue_messages;

/// As in the SAM template.
const BATCH_SIZE: usize = 10;

#[derive(Debug, Default)]
pub struct StateTable {
    items: BTreeMap<(String, String), Item>,
    writes: u64,
    /// Counted only if set, since measuring items is slow.
    pub units: Option<Units>,
}

/// As DynamoDB would bill them, taking an item's size to be that of its JSON.
#[derive(Debug, Clone, Copy, Default)]
pub struct Units {
    pub read: usize,
    pub written: usize,
    pub largest_item_bytes: usize,
}

fn owned(key: Key) -> (String, String) {
    (key.cluster.to_owned(), key.item.to_owned())
}

impl Units {
    pub fn count_read<'v>(&mut self, bodies: impl IntoIterator<Item = &'v Value>) {
        self.read += bodies.into_iter().map(size).sum::<usize>().div_ceil(4096).max(1);
    }

    pub fn count_write(&mut self, body: &Value) {
        self.written += size(body).div_ceil(1024);
        self.largest_item_bytes = self.largest_item_bytes.max(size(body));
    }
}

fn size(body: &Value) -> usize {
    body.to_string().len()
}

impl StateTable {
    pub fn get(&self, key: Key) -> Option<&Item> {
        self.items.get(&owned(key))
    }

    pub fn list<'t>(&'t self, prefix: Key<'t>) -> impl Iterator<Item = &'t Item> {
        let from = self.items.range(owned(prefix)..);
        from.take_while(move |((cluster, item), _)| cluster == prefix.cluster && item.starts_with(prefix.item))
            .map(|(_, item)| item)
    }

    /// Counts one read of `found`.
    pub fn billed(&mut self, found: Vec<Item>) -> Vec<Item> {
        self.units.iter_mut().for_each(|units| units.count_read(found.iter().map(|item| &*item.body)));
        found
    }

    pub fn put(&mut self, key: Key, body: Value, expect: Expect) -> Outcome<String> {
        self.require(key, expect)?;
        self.writes += 1;
        self.units.iter_mut().for_each(|units| units.count_write(&body));
        let revision = self.writes.to_string();
        self.items
            .insert(owned(key), Item { name: key.item.to_owned(), revision: revision.clone(), body: body.into() });
        Ok(revision)
    }

    pub fn delete(&mut self, key: Key, expect: Expect) -> Outcome<()> {
        self.require(key, expect)?;
        self.items.remove(&owned(key));
        self.units.iter_mut().for_each(|units| units.written += 1);
        Ok(())
    }

    fn require(&self, key: Key, expect: Expect) -> Outcome<()> {
        let holds = match expect {
            Expect::Anything => true,
            Expect::Absent => self.get(key).is_none(),
            Expect::Revision(revision) => self.get(key).is_some_and(|item| item.revision == revision),
        };
        if holds { Ok(()) } else { Err(Fault::new(FaultKind::Conflict, key.item, "the condition does not hold")) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Function {
    SpecChange,
    Interruption,
    PendingPods,
    Reconcile,
    Provision,
}

#[derive(Debug, Clone)]
pub struct Delivery {
    pub function: Function,
    pub payload: Value,
    pub due: Timestamp,
    pub attempts: u32,
}

/// Interruption events reach their function through a queue. A batch that is being retried stays as it is.
pub(crate) fn in_batches(mut due: Vec<Delivery>) -> Vec<Delivery> {
    let is_event =
        |each: &mut Delivery| each.function == Function::Interruption && each.payload.get("Records").is_none();
    let events: Vec<_> = due.extract_if(.., is_event).collect();
    for batch in events.chunks(BATCH_SIZE) {
        let payload = queue_messages(batch.iter().map(|event| event.payload.to_string()));
        due.extend(batch.first().map(|first| Delivery { payload, ..*first }));
    }
    due
}

impl Delivery {
    /// The retry that the SAM template's settings give a failed invocation, if any is left.
    pub fn retry(self, now: Timestamp) -> Result<Delivery, Value> {
        let (most_attempts, wait_seconds) = match self.function {
            Function::SpecChange => (10, 5),
            Function::Interruption => (18, 10),
            Function::PendingPods => (3, 60),
            Function::Reconcile => (5, 180),
            Function::Provision => (5, 540),
        };
        let attempts = self.attempts + 1;
        if attempts < most_attempts {
            Ok(Delivery { due: Timestamp(now.0 + wait_seconds), attempts, ..self })
        } else {
            Err(self.payload)
        }
    }
}
