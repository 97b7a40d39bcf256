//! Teams, manifests and charts. No Helm runs here: each story ends the Jobs itself.

use std::cell::Cell;
use std::rc::Rc;

use serde_json::Value;
use spotfall_core::names::CREATED_BY_TAG;
use spotfall_engine::admission::revision;
use spotfall_engine::ports::Access;
use spotfall_engine::status::{Phase, ProvisioningStatus};

use crate::prelude::*;
use crate::whole_cluster::{apply, built, created, is_in};

const PERSON: &str = "arn:aws:iam::000000000000:role/person";

fn chart(name: &str, version: &str) -> Value {
    json!({ "name": name, "chart": name, "repository": "https://charts.example.com", "version": version })
}

fn object(kind: &str, name: &str) -> Value {
    json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name } })
}

fn with(software: &[Value]) -> Value {
    created(8, json!({ "software": software }))
}

fn has(story: &Story, key: &str) -> bool {
    story.world().cluster.manifests.contains_key(key)
}

fn status(story: &Story) -> ProvisioningStatus {
    story.world().status().provisioning.expect("it has run")
}

/// Ends the one running Job, and returns its verb and release.
fn end_job(story: &Story, ending: &str, last_words: &str) -> Option<String> {
    let mut world = story.world();
    let now = world.now();
    let mut running =
        world.cluster.manifests.values_mut().filter(|found| found["kind"] == "Job" && found["status"].is_null());
    let job = running.next()?;
    assert!(running.next().is_none(), "two Jobs run at once");
    let condition =
        json!({ "type": ending, "status": "True", "reason": "BackoffLimitExceeded", "lastTransitionTime": now });
    job["status"] = json!({ "conditions": [condition], "last_words": last_words });
    let arguments = &job["spec"]["template"]["spec"]["containers"][0]["args"];
    Some(format!("{} {}", arguments[0].as_str()?, arguments[1].as_str()?))
}

fn converge(story: &mut Story, document: Value) -> Vec<String> {
    let (wanted, mut jobs) = (Some(revision(&document)), Vec::new());
    story.world().put_spec(document);
    for _ in 0..100 {
        jobs.extend(end_job(story.run(seconds(10)), "Complete", ""));
        if (status(story).phase, &status(story).revision) == (Phase::Ready, &wanted) {
            return jobs;
        }
    }
    panic!("it did not converge: {:?}", status(story).message);
}

#[test]
fn software_is_installed_in_order_upgraded_only_when_it_changes_and_removed_in_reverse() {
    let mut story = built(with(&[]));
    let settings = json!({ "name": "settings", "manifests": [object("ConfigMap", "a"), object("Namespace", "b")] });
    let all = |version| with(&[chart("first", version), settings.clone(), chart("last", "1.0.0")]);
    story.world().put_spec(all("1.0.0"));
    assert!(!has(story.run(minutes(5)), "ConfigMap/a"), "it waits for the chart before it");
    assert_eq!(converge(&mut story, all("1.0.0")), ["upgrade first", "upgrade last"]);
    story.assert_at_rest();

    story.world().cluster.manifests.remove("ConfigMap/a");
    assert_eq!(converge(&mut story, all("1.1.0")), ["upgrade first"]);
    assert!(has(&story, "ConfigMap/a"));

    assert_eq!(converge(&mut story, with(&[])), ["uninstall last", "uninstall first"]);
    assert!(
        has(&story, "Namespace/b") && !has(&story, "ConfigMap/a") && !has(&story, "ClusterRoleBinding/spotfall-helm")
    );
}

#[test]
fn helm_neither_fails_on_a_conflict_nor_runs_again_for_a_release_that_an_earlier_version_installed() {
    let job = |story: &Story| story.world().cluster.manifests["Job/spotfall-system/helm-app"].clone();
    let has_flag = |job: &Value, flag: &str| {
        job["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap().contains(&flag.into())
    };
    let (mut story, mut step) = (built(with(&[])), chart("app", "1.0.0"));
    converge(&mut story, with(&[step.clone()]));
    assert!(has_flag(&job(&story), "--server-side=false") && !has_flag(&job(&story), "--force-conflicts"));
    // What 0.1.0 recorded for this chart.
    assert_eq!(story.world().inventory().releases[0].content.as_deref(), Some("80e46f1cbdac"));

    step["server_side"] = true.into();
    assert_eq!(converge(&mut story, with(&[step])), ["upgrade app"]);
    assert!(has_flag(&job(&story), "--server-side=true") && has_flag(&job(&story), "--force-conflicts"));
    assert!(!has_flag(&job(&story), "--server-side=false"));
}

#[test]
fn a_running_job_is_never_cut_short_by_a_change() {
    let mut story = built(with(&[]));
    story.world().put_spec(with(&[chart("app", "1.0.0")]));
    story.run(minutes(2));
    assert_eq!(converge(&mut story, with(&[])), ["upgrade app", "uninstall app"]);
}

#[test]
fn a_failed_chart_shows_in_status_holds_up_what_follows_and_is_tried_again_later() {
    let mut story = built(with(&[]));
    story.world().put_spec(with(&[chart("first", "1.0.0"), chart("last", "1.0.0")]));
    end_job(story.run(minutes(1)), "Failed", "pulling\nError: no chart version found\n").unwrap();
    let failed = status(story.run_until(minutes(1), is_in(Phase::Blocked)));
    assert!(failed.message.unwrap().starts_with("first failed: no chart version found; see kubectl logs"));
    assert_eq!(failed.outputs["software"], json!({ "first": "blocked", "last": "in_progress" }));
    assert_eq!((story.scale(1).run(minutes(12)).ready(), end_job(&story, "Complete", "")), (1, None));
    assert_eq!(end_job(story.run(minutes(5)), "Complete", "").unwrap(), "upgrade first");
}

#[test]
fn the_error_of_a_chart_with_secret_values_is_not_repeated() {
    let mut story = built(with(&[]));
    let mut step = chart("app", "1.0.0");
    step["values_secret"] = "app".into();
    story.world().put_spec(with(&[step]));
    end_job(story.run(minutes(1)), "Failed", "Error: cannot use hunter2").unwrap();
    assert!(!json!(status(story.run_until(minutes(1), is_in(Phase::Blocked)))).to_string().contains("hunter2"));
}

#[test]
fn an_object_that_was_there_before_is_not_deleted() {
    let mut story = built(with(&[]));
    story.world().cluster.apply(&object("ConfigMap", "theirs"));
    converge(&mut story, with(&[json!({ "name": "patch", "manifests": [object("ConfigMap", "theirs")] })]));
    converge(&mut story, with(&[]));
    assert!(has(&story, "ConfigMap/theirs"));
}

#[test]
fn stopping_the_provisioner_after_each_write_in_turn_leaves_no_software_behind() {
    let life = |fatal_write: u32| {
        let mut story = built(with(&[]));
        let writes = Rc::new(Cell::new(0));
        let seen = Rc::clone(&writes);
        story.intercept(move |call, _| {
            let counts = call.writes && call.function == Function::Provision;
            seen.set(seen.get() + u32::from(counts));
            if counts && seen.get() == fatal_write { Fate::LandAndDie } else { Fate::Succeed }
        });
        let settings = json!({ "name": "settings", "manifests": [object("ConfigMap", "a")] });
        let mut jobs = converge(&mut story, with(&[chart("app", "1.0.0"), settings]));
        jobs.extend(converge(&mut story, with(&[])));
        jobs.dedup();
        assert_eq!(jobs, ["upgrade app", "uninstall app"], "write {fatal_write}");
        assert!(!has(&story, "ConfigMap/a") && !has(&story, "ClusterRoleBinding/spotfall-helm"), "write {fatal_write}");
        writes.get()
    };
    (1..=life(0)).for_each(|write| _ = life(write));
}

#[test]
fn an_administrator_who_becomes_a_team_member_loses_the_rest() {
    let mut story = built(created(8, json!({ "admin_principal_arns": [PERSON] })));
    let access =
        |story: &Story| story.world().fleet.plane().unwrap().access.get(PERSON).map(|(access, _)| access.clone());
    let team = json!({ "teams": { "vision": { "members": [PERSON], "quota": { "requests.nvidia.com/gpu": 2 } } } });
    apply(&mut story, created(8, team), Phase::Ready);
    assert_eq!(access(&story), Some(Access::group("spotfall:team:vision")));
    assert!(has(&story, "ResourceQuota/vision/spotfall") && has(&story, "RoleBinding/vision/spotfall:edit"));
    apply(&mut story, created(8, json!({})), Phase::Ready);
    assert!(
        access(&story).is_none() && !has(&story, "RoleBinding/vision/spotfall:edit") && has(&story, "Namespace/vision")
    );
}

/// A cluster with two charts and two objects, one of them its owner's, who has then taken it over from Spotfall.
fn taken_over() -> Story {
    let mut story = built(with(&[]));
    story.world().cluster.apply(&object("ConfigMap", "theirs"));
    let settings =
        json!({ "name": "settings", "manifests": [object("ConfigMap", "ours"), object("ConfigMap", "theirs")] });
    converge(&mut story, with(&[chart("first", "1.0.0"), settings, chart("last", "1.0.0")]));
    story.world().fleet.plane().expect("a cluster").cluster.tags.remove(CREATED_BY_TAG);
    story.run(minutes(11)).put_spec(spec(8, json!({ "lifecycle": "destroy" })));
    story
}

/// Ends each Job with the next of `endings`, and returns them all once the destroy has finished.
fn destroy(story: &mut Story, endings: &[&str]) -> Vec<String> {
    let mut jobs = Vec::new();
    for ending in endings {
        let job = end_job(story.run(minutes(1)), ending, "Error: timed out");
        assert!(!story.instances().is_empty(), "Helm needs a node");
        jobs.extend(job);
    }
    story.run_until(minutes(40), is_in(Phase::Destroyed));
    assert!(has(story, "ConfigMap/theirs") && !has(story, "ConfigMap/ours"));
    assert!(!has(story, "ClusterRoleBinding/spotfall-helm") && story.world().fleet.control_plane.is_some());
    jobs
}

fn left_installed(story: &Story) -> Vec<String> {
    status(story).leftovers.expect("what a destroy left").software.into_iter().collect()
}

#[test]
fn a_destroy_uninstalls_in_reverse_from_a_cluster_that_outlives_it() {
    let mut story = taken_over();
    assert_eq!(destroy(&mut story, &["Complete"; 2]), ["uninstall last", "uninstall first"]);
    assert_eq!(left_installed(&story), [""; 0]);
    let kept = Vec::from_iter(status(&story).leftovers.unwrap().data.into_iter().filter_map(|each| each.id));
    let stacks = Vec::from_iter(story.world().stacks.keys().cloned());
    assert_eq!((kept.len(), kept), (1, stacks), "the cluster runs as a role of its foundation");
}

#[test]
fn a_cluster_that_is_taken_over_keeps_its_role_under_the_spec_of_an_adopted_one() {
    let mut story = built(with(&[]));
    let outputs = |story: &Story| Vec::from_iter(story.world().stacks.values().map(|stack| stack.outputs.clone()));
    let before = outputs(&story);
    story.world().fleet.plane().expect("a cluster").cluster.tags.remove(CREATED_BY_TAG);
    story.run(minutes(11)).put_spec(spec(8, json!({}))).run(minutes(30));
    assert_eq!(outputs(&story), before);
    let provisioning = story.world().status().provisioning.expect("the provisioner has run");
    assert_eq!(provisioning.reason.as_deref(), Some("cannot_change"));
    assert!(provisioning.message.is_some_and(|message| message.contains("the foundation is left as it is")));
}

#[test]
fn a_chart_that_fails_to_go_is_named_and_holds_up_no_other() {
    let mut story = taken_over();
    assert_eq!(destroy(&mut story, &["Failed", "Complete"]), ["uninstall last", "uninstall first"]);
    assert_eq!(left_installed(&story), ["Helm release last/last"]);
}

#[test]
fn charts_whose_jobs_never_end_do_not_hold_up_a_destroy_for_ever() {
    let mut story = taken_over();
    destroy(&mut story, &[]);
    assert_eq!(left_installed(&story), ["Helm release first/first", "Helm release last/last"]);
}
