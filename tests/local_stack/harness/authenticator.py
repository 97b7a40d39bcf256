"""The API server's token webhook. It checks the signature that STS would, then applies the cluster's access entries."""

import base64
import hmac
import json
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlencode, urlsplit

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from .support import REGION

PREFIX = "k8s-aws-v1."


class Authenticator:
    def __init__(self, cluster_name):
        self.cluster_name = cluster_name
        self.sessions = {}  # By access key: the role's ARN and its secret key.
        self.entries = {}  # By role ARN.
        self.admitted = set()

    def __call__(self, _method, _path, _headers, body):
        review = json.loads(body)
        role = self.signer_of(review["spec"]["token"])
        review["status"] = {"authenticated": role in self.entries}
        if role in self.entries:
            entry = self.entries[role]
            is_admin = any(policy.endswith("/AmazonEKSClusterAdminPolicy") for policy in entry["policies"])
            review["status"]["user"] = {"username": role, "groups": entry["groups"] + ["system:masters"] * is_admin}
            self.admitted.add(role)
        return 200, {"Content-Type": "application/json"}, json.dumps(review).encode()

    def signer_of(self, token):
        if not token.startswith(PREFIX) or "=" in token or len(token) > 4096:
            return None
        url = urlsplit(base64.urlsafe_b64decode(token.removeprefix(PREFIX) + "==").decode())
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        signature = query.pop("X-Amz-Signature")
        signed_at = datetime.strptime(query["X-Amz-Date"], "%Y%m%dT%H%M%S%z")
        access_key = query["X-Amz-Credential"].split("/")[0]
        well_formed = (
            url.netloc == f"sts.{REGION}.amazonaws.com"
            and query["Action"] == "GetCallerIdentity"
            and 0 <= int(query["X-Amz-Expires"]) <= 900
            and "x-k8s-aws-id" in query["X-Amz-SignedHeaders"].split(";")
            and abs(datetime.now(UTC) - signed_at) < timedelta(minutes=15)
        )
        if not well_formed or access_key not in self.sessions:
            return None
        role, secret_key = self.sessions[access_key]
        # The request is only ever signed here, never sent.
        unsigned = url._replace(query=urlencode(query)).geturl()
        request = AWSRequest("GET", unsigned, headers={"x-k8s-aws-id": self.cluster_name})
        request.context["timestamp"] = query["X-Amz-Date"]
        signer = SigV4QueryAuth(Credentials(access_key, secret_key), "sts", REGION)
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        return role if hmac.compare_digest(expected, signature) else None
