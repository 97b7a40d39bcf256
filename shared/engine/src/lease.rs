//! One writer for each cluster and kind of work.
//!
//! A lease outlasts the invocation that holds it, so a holder that is killed cannot overlap the next.
//! Whoever finds it held marks it dirty, and the holder wakes the cluster again on release: no wake-up is lost.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::time::Timestamp;

use crate::ports::Expect;
use crate::store::Store;
use crate::{Context, Fault, FaultKind, Outcome};

const ATTEMPTS: u32 = 5;

#[derive(Serialize, Deserialize)]
struct Record {
    holder: String,
    until: Timestamp,
    dirty: bool,
}

pub(crate) struct Lease<'a> {
    store: Store<'a>,
    item: &'a str,
    holder: &'a str,
    revision: String,
}

pub(crate) enum Claim<'a> {
    Held(Lease<'a>),
    /// `check_at` is set for the one caller that marked it dirty, which should look again in case the holder dies.
    Busy {
        check_at: Option<Timestamp>,
    },
}

pub(crate) async fn claim<'a>(
    context: Context<'a>,
    store: Store<'a>,
    item: &'a str,
    length: Duration,
) -> Outcome<Claim<'a>> {
    let mut expired: Option<String> = None;
    for _ in 0..ATTEMPTS {
        let now = context.clock.now();
        let mine = Record { holder: context.invocation.to_owned(), until: now + length, dirty: false };
        let written = store.write(item, &mine, expired.as_deref().map_or(Expect::Absent, Expect::Revision)).await;
        if let Some(revision) = Fault::allow(FaultKind::Conflict, written)? {
            return Ok(Claim::Held(Lease { store, item, holder: context.invocation, revision }));
        }
        let current = store.read::<Record>(item).await?;
        expired = None;
        match &current.value {
            None => {}
            Some(record) if record.until <= now => expired = current.revision,
            Some(record) if record.dirty => return Ok(Claim::Busy { check_at: None }),
            Some(record) => {
                let marked = Record { holder: record.holder.clone(), until: record.until, dirty: true };
                if Fault::allow(FaultKind::Conflict, store.write(item, &marked, current.unchanged()).await)?.is_some() {
                    return Ok(Claim::Busy { check_at: Some(record.until) });
                }
            }
        }
    }
    Err(Fault::new(FaultKind::Conflict, format!("claim {item}"), "it kept changing hands"))
}

impl Lease<'_> {
    /// Returns whether anyone asked for the work while it was held.
    pub async fn release(self) -> Outcome<bool> {
        if Fault::allow(FaultKind::Conflict, self.store.delete(self.item, Expect::Revision(&self.revision)).await)?
            .is_some()
        {
            return Ok(false);
        }
        let current = self.store.read::<Record>(self.item).await?;
        if current.value.as_ref().is_some_and(|record| record.holder == self.holder) {
            self.store.delete(self.item, current.unchanged()).await?;
        }
        Ok(true)
    }
}
