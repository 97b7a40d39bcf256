//! What only some specs use. The test node shows its own group's, and the cluster's Ready nodes show the others'.

use spotfall_core::catalog::{InstanceType, lookup};
use spotfall_core::gpus::GpuSetup;
use spotfall_core::names::EFA_RESOURCE;
use spotfall_core::spec::{Group, Image};
use spotfall_engine::selftest::seen::{Offered, Reserved};

use super::story::see_events;
use super::{Evidence, Finding, confirmed, failed, skipped, unused};
use crate::sequence::Ending;
use crate::step::Step;

impl Evidence<'_> {
    pub(super) fn of_features(&self) -> Vec<(&'static str, Finding)> {
        let seen = &self.course.seen;
        let is_dra = |group: &Group| GpuSetup::of(group).is_dra();
        let is_cut_up = |group: &Group| group.gpu_time_slices > 1 || group.node.mig_profile.is_some();
        // A plugin or a driver that offers too few slices or MIG devices does run.
        let least = if self.copied().is_some_and(is_cut_up) { 1 } else { u64::MAX };
        let (runs, all) = (self.accelerators(least), self.accelerators(u64::MAX));
        let boots = self.by_booting("a node booted with it");
        let efa = self.by_devices(|offered| offered.name == EFA_RESOURCE, u64::MAX);
        vec![
            ("device_plugin", self.feature(|it| has_type(it, |found| found.nvidia_gpus.0 > 0) && !is_dra(it), &runs)),
            ("time_slicing", self.feature(|it| it.gpu_time_slices > 1, &all)),
            ("dra_driver", self.feature(is_dra, &runs)),
            ("mig", self.feature(|it| it.node.mig_profile.is_some(), &all)),
            ("neuron", self.feature(|it| has_type(it, InstanceType::is_neuron), &all)),
            ("efa", self.feature(|it| it.node.efa, &efa)),
            ("raid0", self.feature(|it| it.node.instance_store_raid0, &boots)),
            ("second_volume", self.feature(|it| it.node.containerd_disk_size.is_some(), &boots)),
            ("bottlerocket", self.feature(|it| it.node.ami_family == Image::Bottlerocket, &boots)),
            ("placement_group", self.placement_group()),
            ("reservation", self.reserved(&seen.reservations)),
            ("capacity_block", self.reserved(&seen.blocks)),
            ("ebs_driver", self.ebs_driver()),
            ("auto_mode", self.auto_mode()),
            ("emr_on_eks", self.emr_on_eks()),
            ("zonal_shift", self.zonal_shift()),
        ]
    }

    pub(super) fn copied(&self) -> Option<&Group> {
        self.spec.gpu_worker_groups.get(&self.course.request.like)
    }

    fn feature(&self, is_used_by: impl Fn(&Group) -> bool, on_the_test_node: &Finding) -> Finding {
        if self.copied().is_some_and(&is_used_by) {
            return on_the_test_node.clone();
        }
        let groups = self.spec.groups();
        let mut working = self.course.seen.working_groups.iter();
        match working.find(|name| groups.get(*name).is_some_and(&is_used_by)) {
            Some(name) => confirmed(format!("group {name} uses it, and has a Ready node that offers all its devices")),
            None => self.in_other_group(is_used_by),
        }
    }

    pub(super) fn in_other_group(&self, is_used_by: impl Fn(&Group) -> bool) -> Finding {
        match self.spec.gpu_worker_groups.iter().find(|(_, group)| is_used_by(group)) {
            Some((name, _)) => skipped(format!("it would take a further node; run with --group {name}")),
            None if self.spec.groups().values().any(is_used_by) => {
                skipped("only a CPU group uses it, and none is copied")
            }
            None => unused(),
        }
    }

    pub(super) fn by_booting(&self, message: &str) -> Finding {
        match self.node().and_then(|node| node.joined_at) {
            Some(_) => confirmed(message),
            None if self.is_stuck_at(Step::Join) => failed("the node that has it never joined"),
            None => self.not_reached(),
        }
    }

    fn accelerators(&self, enough: u64) -> Finding {
        self.by_devices(|offered| offered.name != EFA_RESOURCE, enough)
    }

    /// The node must offer all that is expected, or else `enough`.
    fn by_devices(&self, is_meant: fn(&Offered) -> bool, enough: u64) -> Finding {
        match self.node().and_then(|node| node.devices.iter().find(|offered| is_meant(offered))) {
            Some(Offered { name, shown, expected }) if *shown >= enough.min(*expected) => {
                confirmed(format!("the node offered {shown} {name}"))
            }
            Some(Offered { name, shown, expected }) if self.is_stuck_at(Step::Run) || self.has_had_time_to_settle() => {
                failed(format!("the node offered {shown} {name}, and should offer {expected}"))
            }
            _ => self.not_reached(),
        }
    }

    /// A shortage names no cause, so it is never held against the placement group.
    fn placement_group(&self) -> Finding {
        let is_placed = |group: &Group| group.node.placement_group;
        if self.copied().is_some_and(is_placed) {
            match (self.complaints().find(|text| text.to_lowercase().contains("placement")), self.node()) {
                (Some(complaint), _) => failed(complaint),
                (None, Some(_)) => confirmed("an instance was launched into one"),
                (None, None) => self.not_reached(),
            }
        } else if self.course.seen.has_placed_node {
            confirmed("the cluster has a Ready node in one")
        } else {
            self.in_other_group(is_placed)
        }
    }

    fn reserved(&self, reserved: &Reserved) -> Finding {
        if let Some((id, error)) = &reserved.refused {
            failed(format!("AWS refused the latest launch into {id}: {error}"))
        } else if reserved.has_had_a_node {
            confirmed("the cluster has a Ready node in one")
        } else if self.spec.groups().values().any(|group| !group.capacity_reservation_ids.is_empty()) {
            skipped("no node is in one now, and the selftest takes no reserved slot")
        } else {
            unused()
        }
    }

    fn ebs_driver(&self) -> Finding {
        if !self.course.request.with_volume {
            skipped("Spotfall has installed no EBS driver in this cluster")
        } else if self.course.seen.volume_is_mounted {
            confirmed("a pod wrote to a new volume")
        } else if self.has_had_time_to_settle() {
            failed(format!("a pod never got its new volume; {}", see_events()))
        } else {
            self.not_reached()
        }
    }

    fn auto_mode(&self) -> Finding {
        match (self.spec.cluster.auto_mode, self.course.seen.has_auto_mode_node) {
            (false, _) => unused(),
            (true, false) => skipped("Auto Mode has no Ready node now, and the selftest has it buy none"),
            (true, true) => self.by_booting("Auto Mode has a Ready node, and Spotfall's joined beside it"),
        }
    }

    /// EMR creates a virtual cluster only if it can read the namespace.
    fn emr_on_eks(&self) -> Finding {
        let provisioning = self.course.status.provisioning.as_ref();
        match self.spec.platform.emr_on_eks {
            None => unused(),
            Some(_) if provisioning.is_some_and(|run| run.outputs.contains_key("emr_virtual_cluster_id")) => {
                confirmed("EMR has made its virtual cluster on the namespace; no job was run")
            }
            Some(_) => match &self.course.foundation_failure {
                Some(failure) => failed(format!("EMR has no virtual cluster, and {failure}")),
                None => skipped("EMR has not made its virtual cluster yet; see `spotfall status`"),
            },
        }
    }

    fn zonal_shift(&self) -> Finding {
        let seen = &self.course.seen;
        let was_cut_short = matches!(self.course.ending, Ending::Stopped(_));
        match &seen.shifts_fault {
            _ if !self.has_zonal_shift => unused(),
            _ if seen.has_read_shifts => confirmed("a pass read the cluster's zonal shifts; none was started"),
            Some(fault) if !(fault.is_transient() && was_cut_short) => {
                failed(format!("no pass could read the cluster's zonal shifts: {fault}"))
            }
            _ => self.not_reached(),
        }
    }
}

fn has_type(group: &Group, is_meant: fn(&InstanceType) -> bool) -> bool {
    group.instance_types.iter().filter_map(|name| lookup(name)).any(is_meant)
}
