//! Publishes a pass's Kubernetes Events, once everything that matters more is done.

use futures::future::join_all;
use spotfall_core::announce::{Announced, Announcement};
use spotfall_core::time::Timestamp;

use crate::Outcome;
use crate::ports::Kubernetes;
use crate::store::{ANNOUNCED, Store, Stored};

/// Waits beyond this come with later passes. Decisions beyond it are in the history alone.
const MOST_AT_ONCE: usize = 25;

#[derive(Default)]
pub(crate) struct News {
    /// Of every round.
    pub decisions: Vec<Announcement>,
    /// Of the last round.
    pub waits: Vec<Announcement>,
}

pub(crate) async fn publish(store: Store<'_>, kubernetes: &dyn Kubernetes, news: News, now: Timestamp) -> Outcome<()> {
    let mut stored: Stored<Announced> =
        if news.waits.is_empty() { Stored::default() } else { store.read_or_default(ANNOUNCED).await? };
    let mut announced = stored.value.clone();
    let due = announced.due(news.waits, now);
    let send = async |all: &[Announcement]| {
        join_all(all.iter().take(MOST_AT_ONCE).map(|each| kubernetes.announce(each, now))).await
    };
    let (of_decisions, of_waits) = futures::join!(send(&news.decisions), send(&due));
    for (wait, _) in due.iter().zip(&of_waits).filter(|(_, sent)| sent.is_ok()) {
        announced.note(wait, now);
    }
    store.replace(ANNOUNCED, &mut stored, announced).await?;
    of_decisions.into_iter().chain(of_waits).collect()
}
