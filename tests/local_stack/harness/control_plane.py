"""A real etcd, kube-apiserver, controller manager and scheduler, configured as EKS does."""

import base64
import contextlib
import json
import secrets
import shutil
import threading
from urllib.parse import quote

import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from .processes import server
from .support import LOOPBACK, PATIENCE, TOOLS, free_port, wait_for

BINARIES = TOOLS / "kubernetes/bin"
# These servers are small and short-lived, so they get memory in exchange for time.
GO_SETTINGS = {"GOGC": "400"}


class Kubernetes:
    """An administrator's client."""

    def __init__(self, url, certificates, token):
        self.url, self.certificates, self.token = url, certificates, token
        self.sessions = threading.local()
        self.processes = {}

    def stop_controllers(self):
        for name in ("kube-scheduler", "kube-controller-manager"):
            self.processes[name].kill()

    def session(self):
        """One for each thread."""
        if not hasattr(self.sessions, "session"):
            self.sessions.session = requests.Session()
            self.sessions.session.trust_env = False
        return self.sessions.session

    def request(self, method, path, body=None, missing_ok=False):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body)
        reply = self.session().request(
            method, self.url + path, data=data, headers=headers, verify=self.certificates, timeout=PATIENCE
        )
        assert reply.ok or (missing_ok and reply.status_code == 404), f"{method} {path}: {reply.text}"
        return reply.json()

    def as_service_account(self, pod):
        """A client with the pod's rights."""
        account = (
            f"/api/v1/namespaces/{pod['metadata']['namespace']}/serviceaccounts/{pod['spec']['serviceAccountName']}"
        )
        token = self.request("POST", f"{account}/token", {"spec": {}})["status"]["token"]
        return Kubernetes(self.url, self.certificates, token)

    def items(self, path):
        return self.request("GET", path)["items"]

    @contextlib.contextmanager
    def watch(self, path, selector):
        """Yields a list. When the block has ended, it holds the selected objects as they stood after every change."""

        def versions(objects):
            return {each["metadata"]["uid"]: each["metadata"]["resourceVersion"] for each in objects}

        listing = f"{path}?labelSelector={quote(selector)}"
        first = self.request("GET", listing)
        states = [first["items"]]
        url = f"{self.url}{listing}&watch=true&resourceVersion={first['metadata']['resourceVersion']}"
        headers = {"Authorization": f"Bearer {self.token}"}
        with requests.get(url, headers=headers, verify=self.certificates, timeout=PATIENCE, stream=True) as stream:
            stream.raise_for_status()
            yield states
            last, changes = versions(self.items(listing)), stream.iter_lines(chunk_size=None)
            while versions(states[-1]) != last:
                change = json.loads(next(changes, "null"))
                assert change and change["type"] != "ERROR", f"the watch on {path} ended early: {change}"
                others = [each for each in states[-1] if each["metadata"]["uid"] != change["object"]["metadata"]["uid"]]
                states.append(others + [change["object"]] * (change["type"] != "DELETED"))

    def wait_for_namespace(self, name):
        """It takes no pod until the controller manager has given it a service account."""
        wait_for("service account", lambda: self.items(f"/api/v1/namespaces/{name}/serviceaccounts"))

    def install(self, crd):
        """Returns once the new kind is served."""
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.request("POST", path, crd)

        def is_established():
            conditions = self.request("GET", f"{path}/{crd['metadata']['name']}")["status"]["conditions"] or []
            return ("Established", "True") in [(each["type"], each["status"]) for each in conditions]

        wait_for("the new kind", is_established)

    def allows(self, groups, **attributes):
        review = {"spec": {"user": "anyone", "groups": groups, "resourceAttributes": attributes}}
        return self.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]

    def is_up(self):
        """It serves before it is ready, and the controller manager waits only ten seconds for that before it quits."""
        with contextlib.suppress(OSError):
            headers = {"Authorization": f"Bearer {self.token}"}
            url = f"{self.url}/readyz"
            return self.session().get(url, headers=headers, verify=self.certificates, timeout=PATIENCE).ok
        return False

    def endpoint(self):
        return {"url": self.url, "certificate_authority": base64.b64encode(self.certificates.read_bytes()).decode()}


def write_kubeconfig(path, cluster, user):
    context = {"name": "only", "context": {"cluster": "only", "user": "only"}}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "only", "cluster": cluster}],
        "users": [{"name": "only", "user": user}],
        "contexts": [context],
        "current-context": "only",
    }
    path.write_text(json.dumps(config))
    return path


@contextlib.contextmanager
def control_plane(folder, authenticator_url=None, controllers=()):
    """With no authenticator it is for judging placements: only `controllers` run, and a node is as it is given."""
    port, token = free_port(), secrets.token_hex()
    etcd, peer = (f"http://{LOOPBACK}:{free_port()}" for _ in range(2))
    key = folder / "service-accounts.key"
    key.write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
    )
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    client = Kubernetes(f"https://{LOOPBACK}:{port}", folder / "certificates/apiserver.crt", token)
    if authenticator_url:
        webhook = write_kubeconfig(folder / "webhook.json", {"server": authenticator_url}, {})
        flags = [
            f"--authentication-token-webhook-config-file={webhook}",
            "--authentication-token-webhook-version=v1",
            "--authentication-token-webhook-cache-ttl=1s",
        ]
    else:
        flags = ["--disable-admission-plugins=ServiceAccount,TaintNodesByCondition"]
    cluster = {"server": client.url, "certificate-authority": str(client.certificates)}
    admin = write_kubeconfig(folder / "admin.json", cluster, {"token": token})

    with contextlib.ExitStack() as running:
        # pytest keeps the folder, and etcd sets aside over 100 MB.
        running.callback(shutil.rmtree, folder / "etcd", ignore_errors=True)

        def start(name, *flags):
            started = server(folder / f"{name}.log", BINARIES / name, *flags, env=GO_SETTINGS)
            client.processes[name] = running.enter_context(started)

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={client.certificates.parent}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            *flags,
            # It needs a newer etcd than this one, and without that refuses every watch that starts from the present.
            "--feature-gates=WatchList=false",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--enable-admission-plugins=ExtendedResourceToleration",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_for("API server", client.is_up)
        common = f"--kubeconfig={admin}", "--leader-elect=false", "--secure-port=0"
        start("kube-scheduler", *common, "--kube-api-qps=500")
        if authenticator_url:
            # One thread stands in for all the kubelets, and on a busy machine could not keep up their heartbeats.
            patience = "--node-monitor-grace-period=24h", "--node-startup-grace-period=24h"
            start("kube-controller-manager", *common, *patience)
        elif controllers:
            start("kube-controller-manager", *common, "--kube-api-qps=500", f"--controllers={','.join(controllers)}")
        yield client
