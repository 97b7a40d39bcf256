//! Everything that can be refused, checked before anything is created or changed.

use std::collections::{BTreeMap, BTreeSet};

use spotfall_core::catalog::Catalog;
use spotfall_core::layout::{Ground, Network};
use spotfall_core::names::CREATED_BY_TAG;
use spotfall_core::pool::Pool;
use spotfall_core::spec::{Built, Group, Spec};
use spotfall_core::time::Timestamp;
use spotfall_core::version::Version;

use super::{Halt, Run};
use crate::Outcome;
use crate::market::{self, PriceList};
use crate::ports::{Cluster, Subnet};

/// EKS takes no control plane subnets in these zones.
const NO_CONTROL_PLANE: [&str; 3] = ["use1-az3", "usw1-az2", "cac1-az3"];

/// On a cluster whose Secrets key is part of its foundation, and so must never be left out of it.
pub(super) const OWN_KEY_TAG: &str = "spotfall:own-key";
/// On a cluster whose foundation holds the roles that Auto Mode runs on.
pub(super) const AUTO_MODE_TAG: &str = "spotfall:auto-mode";

/// Where the cluster is, or will be.
pub(super) struct Site {
    pub vpc_id: String,
    pub control_plane_subnets: BTreeSet<String>,
    pub functions_in_vpc: bool,
    /// The cluster's, or the one that it will be created at.
    pub version: Version,
    pub prices: PriceList,
    /// The fleet groups that name what is not in the VPC. They hold up no other.
    pub misplaced_fleets: BTreeMap<String, Halt>,
    network: Network,
    catalog: Catalog,
}

impl Site {
    pub fn ground(&self, now: Timestamp) -> Ground<'_> {
        Ground { network: &self.network, catalog: &self.catalog, version: self.version, now }
    }
}

impl Run<'_> {
    /// The cluster is `None` only if it is to be created.
    pub(super) async fn preflight(&mut self) -> Result<(Option<Cluster>, Site), Halt> {
        let found = self.ports.eks.cluster(self.store.cluster).await?;
        let consent = self.consent(found.as_ref());
        let ours = found.as_ref().filter(|_| consent.is_ok());
        // Recording the endpoint lets passes run, and taking it away stops them.
        let endpoint = ours.filter(|cluster| is_up(cluster)).and_then(|cluster| cluster.endpoint.clone());
        let built = ours.map(|cluster| self.built(cluster));
        // Admission refuses these too, but a spec can slip in just before the cluster is first recorded.
        let refusal = built.as_ref().and_then(|built| built.refusals(self.spec).into_iter().next());
        let arn = ours.filter(|cluster| cluster.zonal_shift).map(|cluster| cluster.arn.clone());
        self.record(|it| (it.endpoint, it.built, it.zonal_shift_arn) = (endpoint, built, arn)).await?;
        consent?;
        if let Some(refusal) = refusal {
            return Err(Halt::CannotChange(refusal));
        }
        self.date_old_pools().await?;
        let site = self.survey_site(found.as_ref()).await?;
        Ok((found, site))
    }

    /// An early release did not record which types the spec had. It did record which it last asked EC2 about, so one
    /// that is not among those has been added since. This must come before EC2 is asked again.
    async fn date_old_pools(&mut self) -> Outcome<()> {
        let is_old = |pool: &Pool| {
            pool.types_in_spec.is_empty() && pool.narrowed_to.is_empty() && pool.reservation.is_none() && !pool.outdated
        };
        if !self.inventory.value.pools.iter().any(is_old) {
            return Ok(());
        }
        let asked = market::offerings_asked_for(self.store).await?;
        self.record(|inventory| {
            for pool in inventory.pools.iter_mut().filter(|pool| is_old(pool)) {
                if pool.instance_types.iter().all(|name| asked.contains(name)) {
                    pool.types_in_spec = asked.iter().cloned().collect();
                }
            }
        })
        .await
    }

    pub(super) fn created_by_us(&self, cluster: &Cluster) -> bool {
        cluster.tags.get(CREATED_BY_TAG) == Some(&self.ports.context.deployment.name)
    }

    fn built(&self, cluster: &Cluster) -> Built {
        Built {
            created_by_us: self.created_by_us(cluster),
            version: cluster.version,
            auto_mode: cluster.auto_mode,
            created_with_auto_mode: cluster.tags.contains_key(AUTO_MODE_TAG),
            vpc_id: cluster.vpc_id.clone(),
            kms_key_arn: cluster.kms_key.clone().filter(|_| !cluster.tags.contains_key(OWN_KEY_TAG)),
        }
    }

    fn consent(&self, found: Option<&Cluster>) -> Result<(), Halt> {
        let deployment = self.ports.context.deployment;
        let Some(cluster) = found else {
            return if self.spec.create_cluster {
                Ok(())
            } else {
                Err(Halt::NoCluster { region: deployment.region.clone() })
            };
        };
        let never_adopted = self.inventory.value.built.is_none();
        if self.spec.create_cluster && !self.created_by_us(cluster) && never_adopted {
            Err(Halt::ClusterExists)
        } else if !deployment.manages(&cluster.tags) {
            Err(Halt::NotTagged { arn: cluster.arn.clone(), deployment: deployment.name.clone() })
        } else if !cluster.takes_access_entries {
            Err(Halt::NoAccessEntries { cluster: self.store.cluster.to_owned() })
        } else if cluster.ipv6 {
            Err(Halt::Ipv6)
        } else {
            Ok(())
        }
    }

    async fn survey_site(&self, cluster: Option<&Cluster>) -> Result<Site, Halt> {
        let (spec, deployment) = (self.spec, self.ports.context.deployment);
        let current: Vec<_> = cluster.iter().flat_map(|cluster| cluster.config.subnets.clone()).collect();
        let first_of = |lists: &[&[String]]| {
            lists.iter().find(|list| !list.is_empty()).map(|list| list.to_vec()).unwrap_or_default()
        };
        let (named_workers, named_control) =
            (spec.worker_node_subnet_ids.as_slice(), spec.cluster.control_plane_subnet_ids.as_slice());
        let mut control = if spec.create_cluster {
            first_of(&[named_control, &current, named_workers, &deployment.subnets])
        } else {
            current.clone()
        };
        let workers = first_of(&[named_workers, &control]);

        let groups = spec.groups();
        let of_groups = groups.values().map(|group| &group.subnet_ids);
        let ids: BTreeSet<_> = [&control, &workers, &current, &deployment.subnets]
            .into_iter()
            .chain(of_groups)
            .flatten()
            .cloned()
            .collect();
        let subnets = self.ports.ec2.subnets(&Vec::from_iter(ids)).await?;
        let find = |id: &String| subnets.iter().find(|subnet| subnet.id == *id);
        let vpc_id = cluster
            .map(|cluster| &cluster.vpc_id)
            .or(spec.vpc_id.as_ref())
            .or(control.first().and_then(find).map(|subnet| &subnet.vpc_id));
        let vpc_id = vpc_id.filter(|_| !control.is_empty()).ok_or(Halt::NoNetwork)?.clone();
        if cluster.is_none() && named_control.is_empty() {
            control.retain(|id| find(id).is_none_or(|subnet| !NO_CONTROL_PLANE.contains(&subnet.zone_id.as_str())));
        }
        let in_vpc = |id: &String| find(id).filter(|subnet| subnet.vpc_id == vpc_id);
        let resolve = |field, ids: &[String]| -> Result<Vec<&Subnet>, Halt> {
            ids.iter()
                .map(|id| {
                    in_vpc(id).ok_or_else(|| Halt::WrongNetwork { field, id: id.clone(), vpc_id: vpc_id.clone() })
                })
                .collect()
        };

        let functions_in_vpc = deployment.subnets.iter().any(|id| in_vpc(id).is_some());
        let is_elsewhere = !functions_in_vpc && !deployment.subnets.is_empty();
        if cluster.is_none() && is_elsewhere && deployment.ceilings.creates_only_in_its_own_vpc() {
            return Err(Halt::OtherVpc { vpc_id: vpc_id.clone() });
        }
        if spec.create_cluster {
            let zones: BTreeSet<_> =
                resolve("control_plane_subnet_ids", &control)?.into_iter().map(|subnet| &subnet.zone).collect();
            if zones.len() < 2
                || (cluster.is_some() && zones != current.iter().filter_map(find).map(|subnet| &subnet.zone).collect())
            {
                return Err(Halt::ControlPlaneZones);
            }
            self.check_reach(functions_in_vpc)?;
        }

        // A fleet group whose new settings cannot be built goes on launching the types that it had.
        let names: BTreeSet<_> = spec.instance_types().into_iter().chain(self.fleets().instance_types()).collect();
        let now = self.now();
        let mut network = Network::new();
        // An adopted cluster may list subnets that have since been deleted.
        let workers = if named_workers.is_empty() {
            workers.iter().filter_map(in_vpc).collect()
        } else {
            resolve("worker_node_subnet_ids", &workers)?
        };
        for subnet in workers {
            let zone = network.entry(subnet.zone.clone()).or_default();
            zone.id = Some(subnet.zone_id.clone()).filter(|id| !id.is_empty());
            zone.subnets.insert(subnet.id.clone());
        }
        let mut misplaced_fleets = BTreeMap::new();
        for (name, group) in &groups {
            let named = resolve("subnet_ids", &group.subnet_ids);
            for subnet in named.iter().flatten() {
                let zone = network.entry(subnet.zone.clone()).or_default();
                zone.id = Some(subnet.zone_id.clone()).filter(|id| !id.is_empty());
                zone.named_subnets.insert(subnet.id.clone());
            }
            match named.and(self.check_security_groups(group, &vpc_id).await) {
                Err(halt) if group.is_fleet() => misplaced_fleets.extend([(name.clone(), halt)]),
                checked => checked?,
            }
        }
        for (zone, instance_type) in market::offerings(self.ports.ec2, self.store, names.clone(), now).await? {
            network.entry(zone).and_modify(|zone| zone.instance_types.extend([instance_type]));
        }
        let reserved: Vec<_> = groups.into_values().flat_map(|group| group.capacity_reservation_ids).collect();
        if !reserved.is_empty() {
            for reservation in self.ports.ec2.reservations(&reserved).await? {
                network.entry(reservation.zone.clone()).and_modify(|zone| zone.reservations.push(reservation));
            }
        }
        let mut catalog = market::catalog(self.ports.ec2, self.store, names.clone(), now).await??;
        // A retired pool's nodes cost money for as long as their pods stay.
        let of_pools = self.inventory.value.pools.iter().flat_map(|pool| pool.instance_types.iter().cloned());
        let prices = market::prices(self.ports.prices, self.store, of_pools.chain(names).collect(), now).await?;
        prices.put_into(&mut catalog);
        for (name, zone) in &mut network {
            zone.spot_prices = prices.spot.get(name).cloned().unwrap_or_default();
        }
        let version = self.check_version(cluster).await?;
        Ok(Site {
            vpc_id,
            control_plane_subnets: control.into_iter().collect(),
            functions_in_vpc,
            version,
            prices,
            misplaced_fleets,
            network,
            catalog,
        })
    }

    async fn check_security_groups(&self, group: &Group, vpc_id: &str) -> Result<(), Halt> {
        let named = &group.node.security_group_ids;
        if named.is_empty() {
            return Ok(());
        }
        let found = self.ports.ec2.security_groups(named).await?;
        match named.iter().find(|id| !found.iter().any(|(own, vpc)| own == *id && vpc == vpc_id)) {
            Some(id) => {
                Err(Halt::WrongNetwork { field: "security_group_ids", id: id.clone(), vpc_id: vpc_id.to_owned() })
            }
            None => Ok(()),
        }
    }

    fn check_reach(&self, functions_in_vpc: bool) -> Result<(), Halt> {
        let settings = &self.spec.cluster;
        let open_to_all = settings.public_access_cidrs.is_empty()
            || settings.public_access_cidrs.iter().any(|range| range.ends_with("/0"));
        let has_fixed_address = !self.ports.context.deployment.subnets.is_empty();
        match settings.cluster_endpoint_public_access {
            _ if functions_in_vpc => Ok(()),
            true if open_to_all || has_fixed_address => Ok(()),
            true => Err(Halt::Unreachable(
                "outside a VPC they have no address that public_access_cidrs could admit; deploy with CreateNetwork=true or SubnetIds",
            )),
            false => Err(Halt::Unreachable(
                "it is private, and they are not in its VPC; deploy with CreateNetwork=true or with SubnetIds in that VPC, or set cluster_endpoint_public_access",
            )),
        }
    }

    async fn check_version(&self, cluster: Option<&Cluster>) -> Result<Version, Halt> {
        let wanted = self.spec.cluster.kubernetes_version.filter(|_| self.spec.create_cluster);
        if let Some(cluster) = cluster.filter(|cluster| wanted.is_none_or(|wanted| wanted == cluster.version)) {
            return Ok(cluster.version);
        }
        let (offered, default) = self.ports.eks.versions().await?;
        match wanted.unwrap_or(default) {
            wanted if offered.contains(&wanted) => Ok(cluster.map_or(wanted, |cluster| cluster.version)),
            wanted => Err(Halt::NoSuchVersion {
                wanted,
                offered: offered.iter().map(Version::to_string).collect::<Vec<_>>().join(", "),
            }),
        }
    }
}

/// Only warnings, since a reservation that has expired must not stop the rest from being looked after.
pub(super) fn unused_reservations(spec: &Spec, pools: &[Pool]) -> Vec<String> {
    let is_used = |id: &String| pools.iter().flat_map(|pool| &pool.reservation).any(|found| found.id == *id);
    let named = spec.groups().into_values().flat_map(|group| group.capacity_reservation_ids);
    let warning = |id| {
        format!(
            "{id} is not used: it must be active or scheduled, of one of its group's instance_types, and in one of its zones"
        )
    };
    named.filter(|id| !is_used(id)).map(warning).collect()
}

pub(super) fn is_up(cluster: &Cluster) -> bool {
    matches!(cluster.status.as_str(), "ACTIVE" | "UPDATING")
}
