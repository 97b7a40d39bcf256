use async_trait::async_trait;
use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{
    ArchitectureType, Filter, InstanceStateName, InstanceTypeInfo, LaunchTemplateBlockDeviceMappingRequest,
    LaunchTemplateEbsBlockDeviceRequest, LaunchTemplateHttpTokensState, LaunchTemplateInstanceMetadataEndpointState,
    LaunchTemplateInstanceMetadataOptionsRequest, LaunchTemplateTagSpecificationRequest, LocationType,
    RequestLaunchTemplateData, ResourceType, Tag, TagSpecification, VolumeType,
};
use spotfall_core::catalog::{Architecture, InstanceType};
use spotfall_core::units::{GpuCount, InstanceId};
use spotfall_engine::ports::{Ec2, LaunchTemplate, RunningInstance, Subnet};
use spotfall_engine::{Outcome, Tags};

use crate::faults::During;
use crate::{SdkConfig, collect_tags};

const VALUES_PER_FILTER: usize = 200;
const ROOT_DEVICE: &str = "/dev/xvda";

pub struct Ec2Client(Client);

impl Ec2Client {
    pub fn new(config: &SdkConfig) -> Self {
        Ec2Client(Client::new(config))
    }
}

/// Filters, not id lists: one unknown id in a list fails the whole call. No values means no call.
fn filters<T: ToString>(name: &str, values: &[T]) -> Vec<Filter> {
    let filter =
        |values: &[T]| Filter::builder().name(name).set_values(Some(values.iter().map(T::to_string).collect())).build();
    values.chunks(VALUES_PER_FILTER).map(filter).collect()
}

fn tags_of(tags: &[Tag]) -> Tags {
    collect_tags(tags.iter().map(|tag| (tag.key(), tag.value())))
}

/// `None` for a type that Spotfall has no image or device plugin for. `scripts/refresh_catalog.py` has the same rules.
fn instance_type(described: &InstanceTypeInfo) -> Option<InstanceType> {
    let name = described.instance_type()?.as_str();
    let gpus = described.gpu_info().map_or(&[][..], |info| info.gpus());
    let other_accelerators = name.starts_with("trn")
        || described.neuron_info().is_some()
        || described.inference_accelerator_info().is_some()
        || described.fpga_info().is_some()
        || described.media_accelerator_info().is_some();
    if other_accelerators || gpus.iter().any(|gpu| gpu.manufacturer() != Some("NVIDIA")) {
        return None;
    }
    let architecture = described.processor_info()?.supported_architectures().iter().find_map(|found| match found {
        ArchitectureType::X8664 => Some(Architecture::X86_64),
        ArchitectureType::Arm64 => Some(Architecture::Arm64),
        _ => None,
    })?;
    let (network, vcpus) = (described.network_info()?, described.v_cpu_info()?.default_v_cpus()?);
    let addresses = network.network_cards().first()?.maximum_network_interfaces()?
        * (network.ipv4_addresses_per_interface()? - 1)
        + 2;
    Some(InstanceType {
        name: name.to_owned(),
        architecture,
        vcpus: u32::try_from(vcpus).ok().filter(|vcpus| *vcpus > 0)?,
        memory_mib: described.memory_info()?.size_in_mib()?.try_into().ok()?,
        max_pods: addresses.min(if vcpus < 30 { 110 } else { 250 }).try_into().ok()?,
        // A fractional GPU is reported with a count of 0, yet shows as one device.
        nvidia_gpus: gpus.iter().map(|gpu| GpuCount(gpu.count().unwrap_or(0).max(1).cast_unsigned())).sum(),
        on_demand_usd: None,
    })
}

#[async_trait(?Send)]
impl Ec2 for Ec2Client {
    async fn instances(&self, ids: &[InstanceId]) -> Outcome<Vec<RunningInstance>> {
        let mut found = Vec::new();
        for filter in filters("instance-id", ids) {
            let reservations =
                self.0.describe_instances().filters(filter).into_paginator().items().send().try_collect().await;
            for instance in
                reservations.during("DescribeInstances", "")?.iter().flat_map(|reservation| reservation.instances())
            {
                let ended = matches!(
                    instance.state().and_then(|state| state.name()),
                    Some(InstanceStateName::ShuttingDown | InstanceStateName::Terminated)
                );
                found.extend(instance.instance_id().map(|id| RunningInstance {
                    id: id.into(),
                    tags: tags_of(instance.tags()),
                    alive: !ended,
                }));
            }
        }
        Ok(found)
    }

    async fn terminate(&self, id: &InstanceId) -> Outcome<()> {
        self.0.terminate_instances().instance_ids(&id.0).send().await.during("TerminateInstances", &id.0).map(drop)
    }

    async fn subnets(&self, ids: &[String]) -> Outcome<Vec<Subnet>> {
        let mut found = Vec::new();
        for filter in filters("subnet-id", ids) {
            let subnets = self
                .0
                .describe_subnets()
                .filters(filter)
                .into_paginator()
                .items()
                .send()
                .try_collect()
                .await
                .during("DescribeSubnets", "")?;
            found.extend(subnets.into_iter().filter_map(|subnet| {
                Some(Subnet {
                    id: subnet.subnet_id?,
                    zone: subnet.availability_zone?,
                    zone_id: subnet.availability_zone_id.unwrap_or_default(),
                    vpc_id: subnet.vpc_id?,
                })
            }));
        }
        Ok(found)
    }

    async fn instance_types(&self, names: &[String]) -> Outcome<Vec<InstanceType>> {
        let mut found = Vec::new();
        for filter in filters("instance-type", names) {
            let described =
                self.0.describe_instance_types().filters(filter).into_paginator().items().send().try_collect().await;
            found.extend(described.during("DescribeInstanceTypes", "")?.iter().filter_map(instance_type));
        }
        Ok(found)
    }

    async fn offerings(&self, instance_types: &[String]) -> Outcome<Vec<(String, String)>> {
        let mut found = Vec::new();
        for filter in filters("instance-type", instance_types) {
            let request =
                self.0.describe_instance_type_offerings().location_type(LocationType::AvailabilityZone).filters(filter);
            let offerings = request
                .into_paginator()
                .items()
                .send()
                .try_collect()
                .await
                .during("DescribeInstanceTypeOfferings", "")?;
            found.extend(
                offerings
                    .into_iter()
                    .filter_map(|offering| Some((offering.location?, offering.instance_type?.as_str().to_owned()))),
            );
        }
        Ok(found)
    }

    async fn launch_template_tags(&self, name: &str) -> Outcome<Option<Tags>> {
        let request = self.0.describe_launch_templates().set_filters(Some(filters("launch-template-name", &[name])));
        let templates =
            request.into_paginator().items().send().try_collect().await.during("DescribeLaunchTemplates", name)?;
        Ok(templates.first().map(|template| tags_of(template.tags())))
    }

    async fn create_launch_template(&self, template: &LaunchTemplate) -> Outcome<()> {
        let tags = || {
            Some(
                template
                    .tags
                    .iter()
                    .map(|(key, value)| Tag::builder().key(key).value(value).build())
                    .collect::<Vec<_>>(),
            )
        };
        let tags_on = |resource| {
            LaunchTemplateTagSpecificationRequest::builder().resource_type(resource).set_tags(tags()).build()
        };
        let root_volume = LaunchTemplateEbsBlockDeviceRequest::builder()
            .volume_type(VolumeType::Gp3)
            .volume_size(template.disk_gib.cast_signed())
            .encrypted(true)
            .delete_on_termination(true);
        // One hop keeps the node's credentials from pods that are not on the host network.
        let metadata = LaunchTemplateInstanceMetadataOptionsRequest::builder()
            .http_endpoint(LaunchTemplateInstanceMetadataEndpointState::Enabled)
            .http_tokens(LaunchTemplateHttpTokensState::Required)
            .http_put_response_hop_limit(1);
        let data = RequestLaunchTemplateData::builder()
            .block_device_mappings(
                LaunchTemplateBlockDeviceMappingRequest::builder()
                    .device_name(ROOT_DEVICE)
                    .ebs(root_volume.build())
                    .build(),
            )
            .set_security_group_ids(Some(template.security_groups.clone()).filter(|groups| !groups.is_empty()))
            .metadata_options(metadata.build())
            .tag_specifications(tags_on(ResourceType::Instance))
            .tag_specifications(tags_on(ResourceType::Volume));
        let request = self
            .0
            .create_launch_template()
            .launch_template_name(&template.name)
            .launch_template_data(data.build())
            .tag_specifications(
                TagSpecification::builder().resource_type(ResourceType::LaunchTemplate).set_tags(tags()).build(),
            );
        request.send().await.during("CreateLaunchTemplate", &template.name).map(drop)
    }

    async fn delete_launch_template(&self, name: &str) -> Outcome<()> {
        self.0
            .delete_launch_template()
            .launch_template_name(name)
            .send()
            .await
            .during("DeleteLaunchTemplate", name)
            .map(drop)
    }
}
