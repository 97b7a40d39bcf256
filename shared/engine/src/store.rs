//! The state table's items, typed. Each has one writer, apart from `lease` and `status`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spotfall_core::layout::Fleets;
use spotfall_core::notice::{Advice, Notice};
use spotfall_core::pool::Pool;
use spotfall_core::reason::Decision;
use spotfall_core::spec::{Built, Spec};
use spotfall_core::time::{Timestamp, minutes};
use spotfall_core::units::InstanceId;
use spotfall_core::version::Version;

use crate::controls::Controls;
use crate::ports::{Endpoint, Expect, Item, Key, Table};
use crate::round::Memory;
use crate::status::Explained;
use crate::{Fault, FaultKind, Outcome};

/// Stored on every item. A release refuses items from a later format rather than misread them.
pub const FORMAT: u64 = 1;
pub const HISTORY_PREFIX: &str = "history#";
/// Apart from history, whose readers take every entry to have been acted on.
pub const WITHHELD_PREFIX: &str = "withheld#";
const NOTICE_PREFIX: &str = "notice#";
const ADVICE_PREFIX: &str = "advice#";
const ADVICE_AND_CONTROLS: &str = "advice";
const HISTORY_LIFETIME: Duration = minutes(30 * 24 * 60);
/// A pass deletes a notice once its instance is gone. This is for clusters that no pass visits.
const NOTICE_LIFETIME: Duration = minutes(7 * 24 * 60);
/// EventBridge may deliver the event that was withdrawn up to a day late.
const WITHDRAWAL_LIFETIME: Duration = minutes(24 * 60);

pub const ACCEPTED: &str = "accepted";
pub const ANNOUNCED: &str = "announced";
/// So named that one query reads it with the advice, and that a release from before controls does not list it.
pub const CONTROLS: &str = "advice-controls";
pub const INVENTORY: &str = "inventory";
pub const MEMORY: &str = "memory";
pub const STATUS: &str = "status";

/// The last spec that passed validation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    pub spec: Spec,
    /// When its discount or its prepaid nodes last changed, which a pass may see much later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repriced_at: Option<Timestamp>,
}

impl Accepted {
    pub fn after(last: Option<&Accepted>, spec: Spec, now: Timestamp) -> Accepted {
        let repriced_at =
            last.and_then(|last| if last.spec.pricing == spec.pricing { last.repriced_at } else { Some(now) });
        Accepted { spec, repriced_at }
    }
}

/// What the provisioner found and made, so that a pass needs no EKS call.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    /// Absent while the cluster is neither built nor adopted. No pass runs then.
    pub endpoint: Option<Endpoint>,
    /// The cluster's, if it has zonal shift enabled. Only then does a pass ask for shifts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zonal_shift_arn: Option<String>,
    /// Those of node groups.
    pub pools: Vec<Pool>,
    /// Present from the first fleet group until a destroy. Only then does a pass list instances by their tags.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleets: Option<Fleets>,
    #[serde(default)]
    pub built: Option<Built>,
    /// Set before anything is applied in Kubernetes, so that destroy knows whether it has to get in.
    #[serde(default)]
    pub installed: bool,
    /// Recorded before they are let in, so that each can be taken out again.
    #[serde(default)]
    pub admins: BTreeSet<String>,
    /// As `admins`, for those who are let in with less.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub members: BTreeSet<String>,
    /// The spec's Kubernetes objects, recorded before they are applied, and in that order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<AppliedObject>,
    /// Recorded before they are installed, and in that order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub releases: Vec<Release>,
    /// Set once it exists, which a virtual cluster has to wait for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub emr_namespace: Option<String>,
    /// The Kubernetes version that the add-ons were last brought up to.
    #[serde(default)]
    pub addons_version: Option<Version>,
    /// The last update of the stack, the cluster and each add-on, so that one that fails is not sent again at once.
    #[serde(default)]
    pub attempts: BTreeMap<String, Attempt>,
    /// The pools that `lifecycle: observe` keeps from being built. A pass that only observes plans as if they were.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub proposed: Vec<Pool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proposed_fleets: Option<Fleets>,
    /// When AWS gave the Spot prices in `pools` and `fleets`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priced_at: Option<Timestamp>,
    /// Whether its foundation has the cluster's own alarms. Without them, the deployment's tell of its trouble.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_alarms: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AppliedObject {
    /// A manifest with nothing but its version, kind, name and namespace.
    pub reference: Value,
    /// It was there before the spec named it, so it is not Spotfall's to delete.
    pub was_there: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub name: String,
    pub namespace: String,
    /// A fingerprint of the Job that last succeeded. `None` while another is under way, or has failed.
    pub content: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub content: String,
    pub at: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Remembered {
    pub memory: Memory,
}

#[derive(Serialize, Deserialize)]
struct Advised {
    instance: InstanceId,
    /// `None` once it is withdrawn.
    advice: Option<Advice>,
    #[serde(default)]
    issued_at: Timestamp,
}

/// One round of a pass that decided something.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub at: Timestamp,
    pub pass: String,
    pub decisions: Vec<Explained<Decision>>,
    pub failures: Vec<String>,
    /// Under `lifecycle: observe`, so none of it was done.
    #[serde(default)]
    pub withheld: bool,
}

/// A value, and the revision to replace if it is written back.
#[derive(Debug, Clone, Default)]
pub struct Stored<T> {
    pub value: T,
    pub revision: Option<String>,
}

impl<T> Stored<T> {
    pub fn unchanged(&self) -> Expect<'_> {
        self.revision.as_deref().map_or(Expect::Absent, Expect::Revision)
    }
}

/// One cluster's part of the table.
#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub table: &'a dyn Table,
    pub cluster: &'a str,
}

impl Store<'_> {
    pub async fn read<T: DeserializeOwned>(&self, item: &str) -> Outcome<Stored<Option<T>>> {
        let Some(found) = self.table.get(self.key(item)).await? else {
            return Ok(Stored { value: None, revision: None });
        };
        Ok(Stored { value: Some(decode(&found)?), revision: Some(found.revision) })
    }

    pub async fn read_or_default<T: DeserializeOwned + Default>(&self, item: &str) -> Outcome<Stored<T>> {
        let Stored { value, revision } = self.read(item).await?;
        Ok(Stored { value: value.unwrap_or_default(), revision })
    }

    pub async fn write(&self, item: &str, value: &impl Serialize, expect: Expect<'_>) -> Outcome<String> {
        self.table.put(self.key(item), encode(value), expect, None).await
    }

    pub async fn write_until(
        &self,
        item: &str,
        value: &impl Serialize,
        expect: Expect<'_>,
        expires_at: Timestamp,
    ) -> Outcome<()> {
        self.table.put(self.key(item), encode(value), expect, Some(expires_at)).await.map(drop)
    }

    /// Writes `value` if it differs from what was read, and fails if someone else has written since.
    pub async fn replace<T: Serialize + PartialEq>(&self, item: &str, stored: &mut Stored<T>, value: T) -> Outcome<()> {
        if stored.value != value {
            let revision = self.write(item, &value, stored.unchanged()).await?;
            *stored = Stored { value, revision: Some(revision) };
        }
        Ok(())
    }

    pub async fn delete(&self, item: &str, expect: Expect<'_>) -> Outcome<()> {
        self.table.delete(self.key(item), expect).await
    }

    pub async fn notices(&self) -> Outcome<BTreeMap<InstanceId, Notice>> {
        let items = self.table.list(self.key(NOTICE_PREFIX)).await?;
        items.iter().map(|item| Ok((item.name.trim_start_matches(NOTICE_PREFIX).into(), decode(item)?))).collect()
    }

    /// The first notice for an instance stands.
    pub async fn add_notice(&self, instance: &InstanceId, notice: &Notice) -> Outcome<()> {
        let item = format!("{NOTICE_PREFIX}{instance}");
        let written = self
            .table
            .put(self.key(&item), encode(notice), Expect::Absent, Some(notice.deadline + NOTICE_LIFETIME))
            .await;
        Fault::allow(FaultKind::Conflict, written).map(drop)
    }

    pub async fn forget_notice(&self, instance: &InstanceId) -> Outcome<()> {
        self.delete(&format!("{NOTICE_PREFIX}{instance}"), Expect::Anything).await
    }

    pub async fn advice(&self) -> Outcome<Vec<(InstanceId, Advice)>> {
        Ok(self.advice_and_controls().await?.0)
    }

    /// Controls that cannot be decoded fail apart, so that a pass can go on.
    pub async fn advice_and_controls(&self) -> Outcome<(Vec<(InstanceId, Advice)>, Outcome<Controls>)> {
        let items = self.table.list(self.key(ADVICE_AND_CONTROLS)).await?;
        let controls = items.iter().find(|item| item.name == CONTROLS).map_or(Ok(Controls::default()), decode);
        let given = |Advised { instance, advice, .. }| Some((instance, advice?));
        let advice = items.iter().filter(|item| item.name.starts_with(ADVICE_PREFIX));
        Ok((advice.filter_map(|item| decode(item).map(given).transpose()).collect::<Outcome<_>>()?, controls))
    }

    /// The latest on each topic stands, until it lapses. Events come in any order, so that is the last one issued.
    pub async fn set_advice(
        &self,
        instance: &InstanceId,
        topic: &str,
        advice: Option<Advice>,
        issued_at: Timestamp,
    ) -> Outcome<()> {
        let item = format!("{ADVICE_PREFIX}{instance}#{topic}");
        let stored = self.read::<Advised>(&item).await?;
        if stored.value.as_ref().is_some_and(|known| known.issued_at > issued_at) {
            return Ok(());
        }
        let advised = Advised { instance: instance.clone(), advice, issued_at };
        let expires_at = advice.map_or(issued_at + WITHDRAWAL_LIFETIME, |advice| advice.lapses_at());
        self.write_until(&item, &advised, stored.unchanged(), expires_at).await
    }

    pub async fn add_history(&self, entry: &HistoryEntry, round: u32) -> Outcome<()> {
        let prefix = if entry.withheld { WITHHELD_PREFIX } else { HISTORY_PREFIX };
        let item = format!("{prefix}{}#{}#{round}", entry.at, entry.pass);
        self.write_until(&item, entry, Expect::Anything, entry.at + HISTORY_LIFETIME).await
    }

    fn key<'k>(&'k self, item: &'k str) -> Key<'k> {
        Key { cluster: self.cluster, item }
    }
}

fn encode(value: &impl Serialize) -> Value {
    let mut body = json!(value);
    body["format"] = FORMAT.into();
    body
}

pub fn decode<T: DeserializeOwned>(item: &Item) -> Outcome<T> {
    let unreadable = |why: String| Fault::new(FaultKind::Invalid, format!("read the state item {}", item.name), why);
    match item.body["format"].as_u64() {
        Some(FORMAT) => T::deserialize(&*item.body).map_err(|error| unreadable(error.to_string())),
        _ => Err(unreadable(format!("its format is {}, and this release reads {FORMAT}", item.body["format"]))),
    }
}
