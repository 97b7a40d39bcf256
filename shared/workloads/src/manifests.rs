//! The cluster that some manifests would make, with every pod that is not bound waiting for a node.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as api;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use spotfall_core::kubernetes::{ClusterView, Owner, Placement, parse_quantity_millis};

use crate::controllers::{self, Batch, MAX_PODS};
use crate::{ClaimingPod, Volume, objects, pods};

#[derive(Default)]
pub struct Manifests {
    view: ClusterView,
    pods: Vec<ClaimingPod>,
    volumes: Vec<Volume>,
    pub warnings: BTreeSet<String>,
    /// Kinds that are not known to create pods.
    pub passed_over: BTreeSet<String>,
}

impl Manifests {
    /// Takes an object, or a list of them.
    pub fn add(&mut self, document: &Value) -> Result<(), String> {
        if let Some(items) = document.as_array().or(document["items"].as_array()) {
            return items.iter().try_for_each(|item| self.add(item));
        }
        let Some(kind) = document["kind"].as_str() else {
            return if document.is_null() {
                Ok(())
            } else {
                Err("a document has no kind, so it is not a Kubernetes object".to_owned())
            };
        };
        let metadata = &document["metadata"];
        let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or("unnamed");
        self.add_object(kind, name.trim_end_matches('-'), document).map_err(|cause| format!("{kind} {name}: {cause}"))
    }

    pub fn into_view(self) -> ClusterView {
        ClusterView { pods: pods::with_volumes(self.pods, &self.volumes), ..self.view }
    }

    fn add_object(&mut self, kind: &str, name: &str, document: &Value) -> Result<(), String> {
        let namespace = document["metadata"]["namespace"].as_str().unwrap_or("default");
        match kind {
            "Pod" if ["Succeeded", "Failed"].iter().any(|phase| document["status"]["phase"] == *phase) => {}
            "Pod" => {
                let pod = self.read(document, name)?;
                self.add_pod(pod, namespace, name.to_owned(), None)?;
            }
            "Node" => {
                let node = self.read(document, name)?;
                self.view.nodes.extend(objects::node(node));
            }
            "PersistentVolume" => {
                let volume = self.read(document, name)?;
                self.volumes.extend(objects::volume(volume));
            }
            "DaemonSet" => {
                let template: api::PodTemplateSpec = self.read(&document["spec"]["template"], name)?;
                self.view.daemon_sets.extend(template.spec.as_ref().map(crate::requirements::requirements));
            }
            _ => match controllers::batches(kind, name, &document["spec"]) {
                Some(batches) => batches?.iter().try_for_each(|batch| self.add_batch(batch, namespace, name))?,
                None => self.passed_over.extend([kind.to_owned()]),
            },
        }
        Ok(())
    }

    fn add_batch(&mut self, batch: &Batch, namespace: &str, controller: &str) -> Result<(), String> {
        let template: api::PodTemplateSpec = self.read(&batch.template, controller)?;
        for name in (0..batch.count).map(|ordinal| format!("{}-{ordinal}", batch.stem)) {
            let mut spec = template.spec.clone().unwrap_or_default();
            spec.volumes.get_or_insert_default().extend(batch.claim_templates.iter().map(|claim| api::Volume {
                persistent_volume_claim: Some(api::PersistentVolumeClaimVolumeSource {
                    claim_name: format!("{claim}-{name}"),
                    read_only: None,
                }),
                ..api::Volume::default()
            }));
            let pod =
                api::Pod { metadata: template.metadata.clone().unwrap_or_default(), spec: Some(spec), status: None };
            self.add_pod(pod, namespace, name, Some(controller))?;
        }
        Ok(())
    }

    fn add_pod(
        &mut self,
        mut pod: api::Pod,
        namespace: &str,
        name: String,
        controller: Option<&str>,
    ) -> Result<(), String> {
        if self.pods.len() as u64 >= MAX_PODS {
            return Err(format!("the files ask for more than {MAX_PODS} pods"));
        }
        if pod.spec.as_ref().is_none_or(|spec| spec.containers.is_empty()) {
            return Err("its pod has no containers".to_owned());
        }
        let metadata = &mut pod.metadata;
        (metadata.namespace, metadata.name, metadata.uid) =
            (Some(namespace.to_owned()), Some(name), Some(self.pods.len().to_string()));
        self.pods.extend(pods::pod(pod).map(|mut read| {
            if read.pod.placement == Placement::Undecided {
                read.pod.placement = Placement::Unschedulable;
            }
            if let Some(controller) = controller {
                read.pod.owner = Owner::Controller(format!("{namespace}/{controller}"));
            }
            read
        }));
        Ok(())
    }

    fn read<T: DeserializeOwned + Serialize>(&mut self, object: &Value, name: &str) -> Result<T, String> {
        let mut object = object.clone();
        spell_out_quantities(&mut object, false)?;
        let typed: T = serde_json::from_value(object.clone()).map_err(|error| error.to_string())?;
        let mut unknown = Vec::new();
        find_dropped_keys(&object["spec"], &json!(typed)["spec"], &mut unknown);
        self.warnings.extend(
            unknown.into_iter().map(|key| format!("{name}: the key {key} is not known, and has no effect here")),
        );
        Ok(typed)
    }
}

/// Manifests give quantities as numbers too. A wrong one would be read as none at all, so it is refused.
fn spell_out_quantities(value: &mut Value, is_quantity: bool) -> Result<(), String> {
    let entries = match value {
        Value::Array(items) => return items.iter_mut().try_for_each(|item| spell_out_quantities(item, false)),
        Value::Object(entries) => entries,
        _ => return Ok(()),
    };
    for (key, entry) in entries {
        if (is_quantity || key == "sizeLimit") && !entry.is_null() {
            let text = entry.as_str().map_or_else(|| entry.to_string(), |text| text.trim().to_owned());
            parse_quantity_millis(&text)
                .ok_or_else(|| format!("{key}: {entry} is not a quantity such as 2, 500m or 16Gi"))?;
            *entry = text.into();
        } else {
            spell_out_quantities(
                entry,
                matches!(key.as_str(), "requests" | "limits" | "overhead" | "allocatable" | "capacity"),
            )?;
        }
    }
    Ok(())
}

fn find_dropped_keys<'v>(given: &'v Value, read: &Value, dropped: &mut Vec<&'v str>) {
    for (key, entry) in given.as_object().into_iter().flatten().filter(|(_, entry)| !entry.is_null()) {
        match read.get(key) {
            Some(kept) => find_dropped_keys(entry, kept, dropped),
            None => dropped.push(key),
        }
    }
    for (index, item) in given.as_array().into_iter().flatten().enumerate() {
        find_dropped_keys(item, &read[index], dropped);
    }
}
