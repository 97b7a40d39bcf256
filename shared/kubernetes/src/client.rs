//! Calls on a cluster's API server.

use std::error::Error;
use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, EvictParams, GroupVersionKind, ListParams, Patch, PatchParams,
    Preconditions,
};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use spotfall_core::action::PodRef;
use spotfall_core::kubernetes::ClusterView;
use spotfall_core::names::CORDON_ANNOTATION;
use spotfall_engine::ports::{Connector, DaemonSet, Deployment, Endpoint, Eviction, Kubernetes, Tokens};
use spotfall_engine::{Fault, FaultKind, Outcome};

use crate::objects;

const PAGE_SIZE: u32 = 500;
/// For a whole listing, however many pages it has.
const LIST_TIMEOUT: Duration = Duration::from_secs(8);
const WRITE_TIMEOUT: Duration = Duration::from_secs(4);
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";
const FIELD_MANAGER: &str = "spotfall";

pub struct ApiServers<T>(pub T);

#[async_trait(?Send)]
impl<T: Tokens> Connector for ApiServers<T> {
    async fn connect(&self, cluster: &str, endpoint: &Endpoint) -> Outcome<Box<dyn Kubernetes>> {
        let client = client(endpoint, self.0.token(cluster).await?);
        Ok(Box::new(ApiServer(
            client.map_err(|error| Fault::new(FaultKind::Invalid, format!("connect to {}", endpoint.url), error))?,
        )))
    }
}

fn client(endpoint: &Endpoint, token: String) -> Result<Client, Box<dyn Error>> {
    let mut config = Config::new(endpoint.url.parse()?);
    // A bundle: during a rotation there are two.
    config.root_cert = Some(
        pem::parse_many(STANDARD.decode(&endpoint.certificate_authority)?)?
            .into_iter()
            .map(pem::Pem::into_contents)
            .collect(),
    );
    config.auth_info.token = Some(token.into());
    // Its retries would sit out a disruption budget's 429 inside one pass.
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

struct ApiServer(Client);

impl ApiServer {
    fn locate<'m>(&self, manifest: &'m Value) -> (Api<DynamicObject>, &'m str) {
        let text = |pointer: &str| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let (group, version) = text("/apiVersion").rsplit_once('/').unwrap_or(("", text("/apiVersion")));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, text("/kind")));
        let api = match text("/metadata/namespace") {
            "" => Api::all_with(self.0.clone(), &resource),
            namespace => Api::namespaced_with(self.0.clone(), namespace, &resource),
        };
        (api, text("/metadata/name"))
    }

    /// Converts page by page, so that only one page of full objects is in memory at a time.
    async fn list<K, T>(&self, fields: Option<&str>, convert: impl Fn(K) -> Option<T>) -> Outcome<Vec<T>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
    {
        let api = Api::<K>::all(self.0.clone());
        let pages = async {
            let mut parameters = ListParams {
                field_selector: fields.map(str::to_owned),
                limit: Some(PAGE_SIZE),
                ..ListParams::default()
            };
            let mut all = Vec::new();
            loop {
                let page = api.list(&parameters).await?;
                all.extend(page.items.into_iter().filter_map(&convert));
                parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
                if parameters.continue_token.is_none() {
                    return Ok(all);
                }
            }
        };
        within(LIST_TIMEOUT, format!("list {}", K::plural(&())), pages).await
    }
}

#[async_trait(?Send)]
impl Kubernetes for ApiServer {
    async fn view(&self) -> Outcome<ClusterView> {
        let (nodes, pods, daemon_sets, budgets) = futures::try_join!(
            self.list(None, objects::node),
            self.list(Some(UNFINISHED), objects::pod),
            self.list(None, |found| objects::daemon_set(found).map(|daemon_set| daemon_set.requirements)),
            self.list(None, objects::budget),
        )?;
        Ok(ClusterView { nodes, pods, daemon_sets, budgets })
    }

    async fn set_cordon(&self, node: &str, cordoned: bool) -> Outcome<()> {
        // One patch, so that the mark and the cordon are never seen apart. Null removes each.
        let patch = json!({
            "metadata": { "annotations": { CORDON_ANNOTATION: cordoned.then_some("true") } },
            "spec": { "unschedulable": cordoned.then_some(true) },
        });
        let nodes = Api::<Node>::all(self.0.clone());
        let operation = format!("{} {node}", if cordoned { "cordon" } else { "uncordon" });
        let patched =
            within(WRITE_TIMEOUT, operation, nodes.patch_metadata(node, &PatchParams::default(), &Patch::Merge(patch)))
                .await;
        Fault::allow(FaultKind::NotFound, patched).map(drop)
    }

    async fn evict(&self, pod: &PodRef) -> Outcome<Eviction> {
        let preconditions = Some(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
        let parameters = EvictParams {
            delete_options: Some(DeleteParams { preconditions, ..DeleteParams::default() }),
            ..EvictParams::default()
        };
        let pods = Api::<Pod>::namespaced(self.0.clone(), &pod.namespace);
        match within(WRITE_TIMEOUT, format!("evict {}/{}", pod.namespace, pod.name), pods.evict(&pod.name, &parameters))
            .await
        {
            Ok(_) => Ok(Eviction::Done),
            // A conflict is the uid precondition: the name now belongs to another pod.
            Err(fault) if matches!(fault.kind, FaultKind::NotFound | FaultKind::Conflict) => Ok(Eviction::Done),
            // 429 is both a budget's refusal and throttling. Either way, later.
            Err(fault) if fault.kind == FaultKind::Throttled => Ok(Eviction::Later),
            Err(fault) => Err(fault),
        }
    }

    async fn daemon_sets(&self) -> Outcome<Vec<DaemonSet>> {
        self.list(None, objects::daemon_set).await
    }

    async fn deployments(&self) -> Outcome<Vec<Deployment>> {
        self.list(None, objects::deployment).await
    }

    async fn apply(&self, manifest: &Value) -> Outcome<()> {
        let (api, name) = self.locate(manifest);
        let parameters = PatchParams::apply(FIELD_MANAGER).force();
        within(WRITE_TIMEOUT, format!("apply {name}"), api.patch(name, &parameters, &Patch::Apply(manifest)))
            .await
            .map(drop)
    }

    async fn delete(&self, manifest: &Value) -> Outcome<()> {
        let (api, name) = self.locate(manifest);
        let deleted =
            within(WRITE_TIMEOUT, format!("delete {name}"), api.delete(name, &DeleteParams::background())).await;
        Fault::allow(FaultKind::NotFound, deleted).map(drop)
    }
}

async fn within<T>(timeout: Duration, operation: String, call: impl Future<Output = kube::Result<T>>) -> Outcome<T> {
    match tokio::time::timeout(timeout, call).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) => {
            let kind = match status.code {
                401 | 403 => FaultKind::Denied,
                404 => FaultKind::NotFound,
                409 | 410 => FaultKind::Conflict,
                429 => FaultKind::Throttled,
                500.. => FaultKind::Unknown,
                _ => FaultKind::Invalid,
            };
            Err(Fault::new(kind, operation, format!("{} {}", status.code, status.message)))
        }
        Ok(Err(error)) => {
            let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
            Err(Fault::new(FaultKind::Unknown, operation, causes.last().map_or_else(String::new, ToString::to_string)))
        }
        Err(_) => Err(Fault::new(FaultKind::Unknown, operation, format!("no answer in {} s", timeout.as_secs()))),
    }
}
