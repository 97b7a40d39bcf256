"""The adapters against a second reading of AWS's APIs, wherever moto implements the call."""

import contextlib
import subprocess

import boto3
import requests
from harness.support import LOOPBACK, REGION, ROOT, TOOLS, free_port, process, wait_for


def test_the_adapters_work_against_moto(tmp_path):
    port = free_port()
    url = f"http://{LOOPBACK}:{port}"
    environment = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": url,
    }

    def is_up():
        with contextlib.suppress(OSError):
            return requests.get(f"{url}/moto-api/", timeout=5).ok

    with process(
        tmp_path / "moto.log", TOOLS / "moto/bin/moto_server", "-H", LOOPBACK, "-p", str(port), env=environment
    ):
        wait_for("moto", is_up)
        session = boto3.Session("test", "test", region_name=REGION)
        ec2, scaling = (session.client(name, endpoint_url=url) for name in ("ec2", "autoscaling"))
        subnets = [subnet["SubnetId"] for subnet in ec2.describe_subnets()["Subnets"][:2]]
        image = ec2.describe_images()["Images"][0]["ImageId"]
        ec2.create_launch_template(
            LaunchTemplateName="base", LaunchTemplateData={"ImageId": image, "InstanceType": "m5.large"}
        )
        scaling.create_auto_scaling_group(
            AutoScalingGroupName="group",
            MinSize=0,
            MaxSize=5,
            VPCZoneIdentifier=subnets[0],
            LaunchTemplate={"LaunchTemplateName": "base"},
        )
        driven = subprocess.run(
            [ROOT / "target/debug/spotfall-adapters", "group", *subnets],
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert driven.returncode == 0, driven.stderr
