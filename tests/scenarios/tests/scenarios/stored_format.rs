//! What a release has stored, later releases must open. Never edit a fixture: add one for a new format.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use spotfall_core::announce::Announced;
use spotfall_core::notice::Notice;
use spotfall_engine::ports::Item;
use spotfall_engine::revisions::Revisions;
use spotfall_engine::status::Status;
use spotfall_engine::store::{Accepted, HistoryEntry, Inventory, Remembered, decode};

use crate::prelude::*;

fn reread<T: DeserializeOwned + Serialize>(item: &Item) -> Value {
    json!(decode::<T>(item).unwrap_or_else(|fault| panic!("{fault}")))
}

/// New fields may appear, but nothing that was there may be lost or changed.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => old.iter().all(|(key, old)| key == "format" || keeps(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

pub fn assert_opens_whole(item: &Item) {
    let reread = match item.name.split('#').next().expect("a name") {
        "accepted" => reread::<Accepted>(item),
        "announced" => reread::<Announced>(item),
        "inventory" => reread::<Inventory>(item),
        "memory" => reread::<Remembered>(item),
        "revisions" => reread::<Revisions>(item),
        "status" => reread::<Status>(item),
        "notice" => reread::<Notice>(item),
        "history" => reread::<HistoryEntry>(item),
        // Their types are private to the code that reads them, which the stories run.
        "cache" | "lease" | "wake" => return,
        other => panic!("no reader for {other}"),
    };
    assert!(keeps(&reread, &item.body), "{}", item.name);
}

#[test]
fn items_of_format_1_open_whole() {
    let items: serde_json::Map<_, _> = serde_json::from_str(include_str!("format-1.json")).unwrap();
    assert!(items.len() > 6);
    for (name, body) in items {
        assert_opens_whole(&Item { name, revision: String::new(), body: body.into() });
    }
}

#[test]
fn every_part_of_memory_keeps_its_stored_name() {
    let body: Value = serde_json::from_str(include_str!("stored/every-field.json")).unwrap();
    assert_opens_whole(&Item { name: "memory".to_owned(), revision: String::new(), body: body.into() });
}

#[test]
fn an_item_from_a_later_format_is_refused_rather_than_misread() {
    let item =
        Item { name: "memory".to_owned(), revision: String::new(), body: json!({ "format": 2, "memory": {} }).into() };
    assert!(decode::<Remembered>(&item).unwrap_err().message.contains("its format is 2"));
}

/// They are from moments in a fleet's launch, a rollout, a hand-over, a recommendation and a return at the cap.
#[test]
fn items_of_fleets_and_hand_overs_open_whole() {
    let moments: BTreeMap<String, BTreeMap<String, Value>> =
        serde_json::from_str(include_str!("stored/fleets.json")).unwrap();
    assert_eq!(moments.len(), 6);
    for (name, body) in moments.into_values().flatten() {
        assert_opens_whole(&Item { name, revision: String::new(), body: body.into() });
    }
}

#[test]
fn revisions_open_whole() {
    let body = json!({ "format": 1, "kept": [{
        "revision": "44136fa355b3", "accepted_at": "2026-07-01T09:30:00Z", "spec": "{}",
        "author": "arn:aws:iam::111122223333:user/ci", "signature": "2026-07-01T09:29:41Z",
    }] });
    assert_opens_whole(&Item { name: "revisions".to_owned(), revision: String::new(), body: body.into() });
}

/// As the binaries of version 0.1.0 left them on the local stack, in the middle of a failover.
#[test]
fn items_that_have_been_through_dynamodb_open_whole() {
    let items: BTreeMap<String, Value> = serde_json::from_str(include_str!("stored/local-stack.json")).unwrap();
    assert_eq!(items.len(), 15);
    for (name, body) in items {
        assert_opens_whole(&Item { name, revision: String::new(), body: body.into() });
    }
}
