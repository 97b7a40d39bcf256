//! What a release has stored, later releases must open. Never edit a fixture: add one for a new format.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use spotfall_core::snapshot::Notice;
use spotfall_engine::ports::Item;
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

#[test]
fn items_of_format_1_open_whole() {
    let items: serde_json::Map<_, _> = serde_json::from_str(include_str!("format-1.json")).unwrap();
    assert!(items.len() > 6);
    for (name, body) in items {
        let item = Item { name, revision: String::new(), body };
        let reread = match item.name.split('#').next().unwrap() {
            "accepted" => reread::<Accepted>(&item),
            "inventory" => reread::<Inventory>(&item),
            "memory" => reread::<Remembered>(&item),
            "status" => reread::<Status>(&item),
            "notice" => reread::<Notice>(&item),
            "history" => reread::<HistoryEntry>(&item),
            other => panic!("no reader for {other}"),
        };
        assert!(keeps(&reread, &item.body), "{}", item.name);
    }
}

#[test]
fn an_item_from_a_later_format_is_refused_rather_than_misread() {
    let item = Item { name: "memory".to_owned(), revision: String::new(), body: json!({ "format": 2, "memory": {} }) };
    assert!(decode::<Remembered>(&item).unwrap_err().message.contains("its format is 2"));
}
