use async_trait::async_trait;
use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::types::AttributeValue;
use serde_json::Value;
use spotfall_core::time::Timestamp;
use spotfall_engine::ports::{Expect, Item, Key, Table};
use spotfall_engine::{Fault, FaultKind, Outcome};

use super::{Attributes, CLUSTER, text};
use crate::SdkConfig;
use crate::faults::During;

const ITEM: &str = "item";
const REVISION: &str = "revision";
const EXPIRES_AT: &str = "expires_at";

pub struct StateTable {
    client: Client,
    name: String,
}

impl StateTable {
    pub fn new(config: &SdkConfig, name: String) -> Self {
        StateTable { client: Client::new(config), name }
    }

    /// Goes backwards from the name `last` to the name `first`, and stops once `keep` has kept `limit` items.
    pub async fn latest<T>(
        &self,
        cluster: &str,
        (first, last): (&str, &str),
        limit: usize,
        keep: impl Fn(&Item) -> Outcome<Option<T>>,
    ) -> Outcome<Vec<T>> {
        let query = self
            .client
            .query()
            .table_name(&self.name)
            .key_condition_expression("cluster_name = :cluster AND #item BETWEEN :first AND :last")
            .expression_attribute_names("#item", ITEM)
            .expression_attribute_values(":cluster", text(cluster))
            .expression_attribute_values(":first", text(first))
            .expression_attribute_values(":last", text(last))
            .consistent_read(true)
            .scan_index_forward(false);
        let (mut items, mut kept) = (query.into_paginator().page_size(200).items().send(), Vec::new());
        while kept.len() < limit
            && let Some(attributes) = items.try_next().await.during("Query", first)?
        {
            kept.extend(keep(&item_of(attributes)?)?);
        }
        Ok(kept)
    }
}

fn key_of(key: Key) -> Attributes {
    Attributes::from([(CLUSTER.to_owned(), text(key.cluster)), (ITEM.to_owned(), text(key.item))])
}

fn item_of(attributes: Attributes) -> Outcome<Item> {
    let body: Value = serde_dynamo::from_item(attributes)
        .map_err(|error| Fault::new(FaultKind::Invalid, "read a state item", error))?;
    let field = |name: &str| body[name].as_str().unwrap_or_default().to_owned();
    Ok(Item { name: field(ITEM), revision: field(REVISION), body: body.into() })
}

#[async_trait(?Send)]
impl Table for StateTable {
    async fn get(&self, key: Key<'_>) -> Outcome<Option<Item>> {
        let request = self.client.get_item().table_name(&self.name).set_key(Some(key_of(key))).consistent_read(true);
        request.send().await.during("GetItem", key.item)?.item.map(item_of).transpose()
    }

    async fn list(&self, prefix: Key<'_>) -> Outcome<Vec<Item>> {
        let query = self
            .client
            .query()
            .table_name(&self.name)
            .key_condition_expression("cluster_name = :cluster AND begins_with(#item, :prefix)")
            .expression_attribute_names("#item", ITEM)
            .expression_attribute_values(":cluster", text(prefix.cluster))
            .expression_attribute_values(":prefix", text(prefix.item))
            .consistent_read(true);
        query
            .into_paginator()
            .items()
            .send()
            .try_collect()
            .await
            .during("Query", prefix.item)?
            .into_iter()
            .map(item_of)
            .collect()
    }

    async fn put(
        &self,
        key: Key<'_>,
        body: Value,
        expect: Expect<'_>,
        expires_at: Option<Timestamp>,
    ) -> Outcome<String> {
        let revision = format!("{:032x}", fastrand::u128(..));
        let mut attributes: Attributes = serde_dynamo::to_item(body)
            .map_err(|error| Fault::new(FaultKind::Invalid, format!("write {}", key.item), error))?;
        attributes.extend(key_of(key));
        attributes.insert(REVISION.to_owned(), text(&revision));
        attributes.extend(expires_at.map(|time| (EXPIRES_AT.to_owned(), AttributeValue::N(time.0.to_string()))));

        let request = self.client.put_item().table_name(&self.name).set_item(Some(attributes));
        // `:new` lets the SDK's retry of a write that did land succeed, instead of conflicting with itself.
        let request = match expect {
            Expect::Anything => request,
            Expect::Absent => request
                .condition_expression("attribute_not_exists(revision) OR revision = :new")
                .expression_attribute_values(":new", text(&revision)),
            Expect::Revision(old) => request
                .condition_expression("revision = :old OR revision = :new")
                .expression_attribute_values(":old", text(old))
                .expression_attribute_values(":new", text(&revision)),
        };
        request.send().await.during("PutItem", key.item)?;
        Ok(revision)
    }

    async fn delete(&self, key: Key<'_>, expect: Expect<'_>) -> Outcome<()> {
        let request = self.client.delete_item().table_name(&self.name).set_key(Some(key_of(key)));
        let request = match expect {
            Expect::Anything => request,
            Expect::Absent => request.condition_expression("attribute_not_exists(revision)"),
            Expect::Revision(old) => {
                request.condition_expression("revision = :old").expression_attribute_values(":old", text(old))
            }
        };
        request.send().await.during("DeleteItem", key.item).map(drop)
    }
}
