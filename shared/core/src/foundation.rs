//! A cluster's static resources, as a CloudFormation template.

use serde_json::{Value, json};

use crate::names::{fingerprint, slug};

pub const NODE_ROLE_OUTPUT: &str = "NodeRoleArn";

pub struct Foundation {
    pub stack_name: String,
    pub template: Value,
}

pub fn render(deployment: &str, region: &str, cluster: &str) -> Foundation {
    // The deployment's IAM policies go by these prefixes. The id is there because IAM names span Regions.
    let id = fingerprint(&[deployment, region, cluster]);
    let managed_policy = |name: &str| json!({ "Fn::Sub": format!("arn:${{AWS::Partition}}:iam::aws:policy/{name}") });
    let template = json!({
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": format!("Spotfall foundation for the cluster {cluster}"),
        "Resources": {
            "NodeRole": {
                "Type": "AWS::IAM::Role",
                "Properties": {
                    "RoleName": format!("{deployment}-node-{id}"),
                    "AssumeRolePolicyDocument": {
                        "Version": "2012-10-17",
                        "Statement": [{ "Effect": "Allow", "Principal": { "Service": "ec2.amazonaws.com" }, "Action": "sts:AssumeRole" }],
                    },
                    "ManagedPolicyArns": (["AmazonEKSWorkerNodePolicy", "AmazonEKS_CNI_Policy", "AmazonEC2ContainerRegistryPullOnly"].map(managed_policy)),
                },
            },
            "PendingPodsAlarm": {
                "Type": "AWS::CloudWatch::Alarm",
                "Properties": {
                    "AlarmName": format!("{deployment}-pending-pods-{cluster}"),
                    "AlarmDescription": "Wakes Spotfall when the scheduler has pods that it cannot place.",
                    "Namespace": "AWS/EKS",
                    "MetricName": "scheduler_pending_pods_UNSCHEDULABLE",
                    "Dimensions": [{ "Name": "ClusterName", "Value": cluster }],
                    "Statistic": "Maximum",
                    "Period": 60,
                    "EvaluationPeriods": 1,
                    "Threshold": 0,
                    "ComparisonOperator": "GreaterThanThreshold",
                    "TreatMissingData": "notBreaching",
                },
            },
        },
        "Outputs": { NODE_ROLE_OUTPUT: { "Value": { "Fn::GetAtt": ["NodeRole", "Arn"] } } },
    });
    Foundation { stack_name: format!("{deployment}-foundation-{}-{id}", slug(cluster, 60)), template }
}
