"""Spotfall, deployed on ministack."""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import boto3
import requests
from boto3.dynamodb.conditions import Key
from botocore.config import Config

from .processes import run, server
from .support import ACCOUNT, BUILD, LOOPBACK, PATIENCE, REGION, ROOT, TOOLS, free_port, wait_for

STACK = "spotfall"
SERVICES = ("cloudformation", "cloudwatch", "ec2", "events", "iam", "kms", "lambda", "logs", "s3", "sns", "sqs")
ON_THE_FACE = ("ARC_ZONAL_SHIFT", "EKS", "EC2", "AUTO_SCALING", "FIS", "PRICING", "SERVICE_QUOTAS", "SSM")
# A session takes a second to read the API models, so all deployments share one.
SESSION = boto3.Session("test", "test", region_name=REGION)


class Deployment:
    def __init__(self, url, environment):
        self.url, self.environment = url, environment
        self.session = SESSION
        options = {"endpoint_url": url, "config": Config(read_timeout=PATIENCE)}
        self.clients = {name: self.session.client(name, **options) for name in SERVICES}
        [stack] = self.clients["cloudformation"].describe_stacks(StackName=STACK)["Stacks"]
        self.outputs = {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}
        resources = self.clients["cloudformation"].describe_stack_resources(StackName=STACK)["StackResources"]
        self.ids = {resource["LogicalResourceId"]: resource["PhysicalResourceId"] for resource in resources}
        self.functions = {
            name.removesuffix("Function"): self.clients["lambda"].get_function_configuration(FunctionName=physical)
            for name, physical in self.ids.items()
            if name.endswith("Function")
        }
        tables = self.session.resource("dynamodb", **options)
        self.specs, self.state = (
            tables.Table(self.outputs["SpecsTableName"]),
            tables.Table(self.outputs["StateTableName"]),
        )
        self.rules = [rule for rule in self.clients["events"].list_rules()["Rules"] if rule.get("EventPattern")]

    def status(self, cluster, section):
        return self.state.get_item(Key={"cluster_name": cluster, "item": "status"}).get("Item", {}).get(section) or {}

    def items(self, cluster, prefix):
        return self.state.query(
            KeyConditionExpression=Key("cluster_name").eq(cluster) & Key("item").begins_with(prefix)
        )["Items"]

    def invoke(self, function, payload, retries=0):
        reply = self.clients["lambda"].invoke(
            FunctionName=self.functions[function]["FunctionName"], Payload=json.dumps(payload)
        )
        result = reply["Payload"].read()
        if retries and "FunctionError" in reply and b"timed out" in result:
            return self.invoke(function, payload, retries - 1)
        assert "FunctionError" not in reply, result
        return json.loads(result or "null")

    def set_trigger(self, function, enabled):
        client, name = self.clients["lambda"], self.functions[function]["FunctionName"]
        [mapping] = client.list_event_source_mappings(FunctionName=name)["EventSourceMappings"]
        client.update_event_source_mapping(UUID=mapping["UUID"], Enabled=enabled)

    def set_timer(self, enabled):
        events = self.clients["events"]
        arn = self.functions["PendingPods"]["FunctionArn"]
        names = events.list_rule_names_by_target(TargetArn=arn)["RuleNames"]
        [name] = [name for name in names if events.describe_rule(Name=name).get("ScheduleExpression")]
        (events.enable_rule if enabled else events.disable_rule)(Name=name)

    def messages(self, function):
        """How many of its wake-ups are due, and how many it is working on."""
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        counts = self.clients["sqs"].get_queue_attributes(QueueUrl=self.ids[f"{function}Queue"], AttributeNames=names)
        return [int(counts["Attributes"][name]) for name in names]

    def targets(self, event):
        """The functions whose rules match, directly or through a queue."""
        events = self.clients["events"]
        whole = json.dumps({"id": "1", "account": ACCOUNT, "region": REGION, "resources": [], **event})
        matching = [
            rule
            for rule in self.rules
            if events.test_event_pattern(EventPattern=rule["EventPattern"], Event=whole)["Result"]
        ]
        arns = [
            target["Arn"] for rule in matching for target in events.list_targets_by_rule(Rule=rule["Name"])["Targets"]
        ]
        queue = self.clients["sqs"].get_queue_attributes(
            QueueUrl=self.ids["InterruptionQueue"], AttributeNames=["QueueArn"]
        )
        queued = ["Interruption"] if queue["Attributes"]["QueueArn"] in arns else []
        return queued + [name for name, function in self.functions.items() if function["FunctionArn"] in arns]

    def publish(self, event):
        """As EventBridge would. No account may put events from an `aws.` source itself."""
        for function in self.targets(event):
            # The queue tries an event again. Here that is only after a timeout, so that any other error shows.
            self.invoke(function, event, retries=17)

    def logs(self):
        pages = (
            self.clients["logs"].get_paginator("filter_log_events").paginate(logGroupName=self.outputs["LogGroupName"])
        )
        return [event["message"] for page in pages for event in page["events"]]

    def policies(self, function):
        iam, role = self.clients["iam"], self.functions[function]["Role"].split("/")[-1]
        names = iam.list_role_policies(RoleName=role)["PolicyNames"]
        inline = [iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"] for name in names]
        attached = [
            policy["PolicyArn"] for policy in iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"]
        ]
        return inline + [
            iam.get_policy_version(PolicyArn=arn, VersionId="v1")["PolicyVersion"]["Document"] for arn in attached
        ]

    def granted(self, function):
        listed = [statement["Action"] for policy in self.policies(function) for statement in policy["Statement"]]
        return {action for each in listed for action in ([each] if isinstance(each, str) else each)}

    def take_dead_letters(self):
        sqs, queue = self.clients["sqs"], self.outputs["DeadLetterQueueUrl"]
        letters = []
        while messages := sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=10).get("Messages"):
            for message in messages:
                sqs.delete_message(QueueUrl=queue, ReceiptHandle=message["ReceiptHandle"])
                letters.append(json.loads(message["Body"]))
        return letters


def is_up(url):
    with contextlib.suppress(OSError):
        return requests.get(f"{url}/_ministack/health", timeout=5).ok
    return False


def sam_deploy(source, parameters, environment):
    overrides = ["--parameter-overrides", *parameters] if parameters else []
    command = [TOOLS / "build/bin/sam", "deploy", "--no-progressbar", *overrides]
    run(command, cwd=source, env=environment, timeout=PATIENCE)


def create_stack(source, parameters, environment):
    """As `sam_deploy` for zipped functions, without the seven seconds that SAM itself takes."""
    url = environment["AWS_ENDPOINT_URL"]
    s3, cloudformation = (SESSION.client(name, endpoint_url=url) for name in ("s3", "cloudformation"))
    s3.create_bucket(Bucket="code")

    def uploaded(found):
        key, name = found.groups()
        s3.put_object(Bucket="code", Key=name, Body=(source / BUILD / name).read_bytes())
        return f"{key}: {'s3:/' if key == 'CodeUri' else url}/code/{name}"

    template = (source / BUILD / "template.yaml").read_text()
    template = re.sub(r"(CodeUri|TemplateURL): (\w+\.zip|\w+/template\.yaml)", uploaded, template)
    s3.put_object(Bucket="code", Key="template.yaml", Body=template)
    pairs = [parameter.split("=", 1) for parameter in parameters]
    cloudformation.create_stack(
        StackName=STACK,
        TemplateURL=f"{url}/code/template.yaml",
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in pairs],
        Capabilities=["CAPABILITY_IAM", "CAPABILITY_AUTO_EXPAND"],
    )
    waiter = cloudformation.get_waiter("stack_create_complete")
    waiter.wait(StackName=STACK, WaiterConfig={"Delay": 0.5, "MaxAttempts": 2 * PATIENCE})


@contextlib.contextmanager
def deployment(folder, face_url, parameters, source=ROOT, port=None, deploy=sam_deploy):
    port = port or free_port()
    url = f"http://{LOOPBACK}:{port}"
    scratch = folder / "tmp"
    scratch.mkdir()
    # Nothing of the user's own AWS setup gets through. The functions inherit this too.
    environment = {
        "PATH": os.defpath,
        "HOME": str(folder),
        "TMPDIR": str(scratch),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": url,
        **{f"AWS_ENDPOINT_URL_{service}": face_url for service in ON_THE_FACE},
        "SAM_CLI_TELEMETRY": "0",
        "SAM_CLI_POLL_DELAY": "0.5",
        "DOCKER_HOST": f"unix://{folder}/no-docker.sock",
        "BIND_HOST": LOOPBACK,
        "GATEWAY_PORT": str(port),
        "IOT_MTLS_ENABLED": "0",
        "SFTP_ENABLED": "0",
        # Each function gets its own role's credentials, and ministack enforces the role's policy.
        "AUTH": "true",
        # Lambda sets this from the template's LogFormat, and ministack does not.
        "AWS_LAMBDA_LOG_FORMAT": "JSON",
        "ACTIONS_SEEN": str(folder / "actions"),
    }
    launcher = Path(__file__).with_name("ministack_launcher.py")
    with contextlib.ExitStack() as running:
        # pytest keeps the folder, and ministack unpacks every function there.
        running.callback(shutil.rmtree, scratch, ignore_errors=True)
        running.enter_context(server(folder / "ministack.log", sys.executable, launcher, env=environment))
        wait_for("ministack", lambda: is_up(url))
        deploy(source, parameters, environment)
        yield Deployment(url, environment)
