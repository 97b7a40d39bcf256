//! Add-ons, to and from the SDK's types.

use aws_sdk_eks::types::{self as sdk, AddonPodIdentityAssociations};
use spotfall_core::version::Version;
use spotfall_engine::ports::{AddonRequest, AddonStatus, InstalledAddon};
use spotfall_engine::{Fault, FaultKind, Outcome};

use super::{EksClient, from_sdk, to_sdk};
use crate::faults::During;

fn identity(addon: &AddonRequest) -> Option<Vec<AddonPodIdentityAssociations>> {
    let (service_account, role) = addon.identity.as_ref()?;
    Some(vec![AddonPodIdentityAssociations::builder().service_account(service_account).role_arn(role).build().ok()?])
}

fn installed(name: String, addon: sdk::Addon) -> InstalledAddon {
    let issues = addon.health().into_iter().flat_map(|health| health.issues());
    InstalledAddon {
        name,
        status: match addon.status() {
            Some(sdk::AddonStatus::Active) => AddonStatus::Active,
            Some(sdk::AddonStatus::Degraded | sdk::AddonStatus::DeleteFailed) => AddonStatus::Degraded,
            Some(sdk::AddonStatus::CreateFailed) => AddonStatus::CreateFailed,
            Some(sdk::AddonStatus::UpdateFailed) => AddonStatus::UpdateFailed,
            _ => AddonStatus::Busy,
        },
        health_issues: issues.filter_map(|issue| issue.message()).map(str::to_owned).collect(),
        version: addon.addon_version.unwrap_or_default(),
        configuration: addon.configuration_values,
        tags: from_sdk(addon.tags),
    }
}

impl EksClient {
    pub(super) async fn installed_addons(&self, cluster: &str) -> Outcome<Vec<InstalledAddon>> {
        let names = self
            .0
            .list_addons()
            .cluster_name(cluster)
            .into_paginator()
            .items()
            .send()
            .try_collect()
            .await
            .during("ListAddons", cluster)?;
        let mut addons = Vec::new();
        for name in names {
            let reply = self
                .0
                .describe_addon()
                .cluster_name(cluster)
                .addon_name(&name)
                .send()
                .await
                .during("DescribeAddon", &name);
            addons.extend(
                Fault::allow(FaultKind::NotFound, reply)?
                    .and_then(|reply| reply.addon)
                    .map(|addon| installed(name, addon)),
            );
        }
        Ok(addons)
    }

    pub(super) async fn default_version_of(&self, addon: &str, version: Version) -> Outcome<Option<String>> {
        let request = self.0.describe_addon_versions().addon_name(addon).kubernetes_version(version);
        let found =
            request.into_paginator().items().send().try_collect().await.during("DescribeAddonVersions", addon)?;
        let is_default = |offer: &&sdk::AddonVersionInfo| {
            offer
                .compatibilities()
                .iter()
                .any(|with| with.default_version() && with.cluster_version().and_then(Version::parse) == Some(version))
        };
        Ok(found
            .iter()
            .flat_map(|info| info.addon_versions())
            .find(is_default)
            .and_then(|offer| offer.addon_version())
            .map(str::to_owned))
    }

    pub(super) async fn send_addon(&self, cluster: &str, addon: &AddonRequest) -> Outcome<()> {
        let request = self
            .0
            .create_addon()
            .cluster_name(cluster)
            .addon_name(&addon.name)
            .addon_version(&addon.version)
            .set_configuration_values(addon.configuration.clone())
            .resolve_conflicts(addon.resolve_conflicts.as_str().into())
            .set_pod_identity_associations(identity(addon))
            .set_tags(to_sdk(&addon.tags));
        request.send().await.during("CreateAddon", &addon.name).map(drop)
    }

    pub(super) async fn send_addon_update(&self, cluster: &str, addon: &AddonRequest) -> Outcome<()> {
        let request = self
            .0
            .update_addon()
            .cluster_name(cluster)
            .addon_name(&addon.name)
            .addon_version(&addon.version)
            // Left out, the old values would stay.
            .configuration_values(addon.configuration.as_deref().unwrap_or("{}"))
            .resolve_conflicts(addon.resolve_conflicts.as_str().into())
            .set_pod_identity_associations(identity(addon));
        request.send().await.during("UpdateAddon", &addon.name).map(drop)
    }
}
