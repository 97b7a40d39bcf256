import contextlib
import gc
import os
import re
import shutil
import sys
import tarfile
import zipfile

import pytest
from harness.deployment import create_stack, sam_deploy
from harness.processes import run
from harness.stack import CLUSTER, ZONES, local_stack
from harness.support import BUILD, ROOT, example

# Before any client exists, so that no test can reach an account or a metadata service.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.pop("AWS_PROFILE", None)
# pytest removes PYTEST_CURRENT_TEST between tests. A stack's thread that is walking the environment then, as requests
# and botocore do to find proxies, fails with a KeyError.
pytest.MonkeyPatch().setattr("_pytest.runner._update_current_test_var", lambda *_: None)
# botocore's models are millions of objects, which the collector would otherwise walk again and again.
gc.set_threshold(50_000)


def watched(running):
    yield running
    # pytest shows this only for a test that failed.
    print(*map(running.status, ("spec", "provisioning", "capacity")), *running.spotfall.logs()[-10:], sep="\n")
    faults, running.face.faults = running.face.faults, []
    assert not faults, faults[0]


@contextlib.contextmanager
def audited_stack(*arguments, **options):
    """The fleet's face judges only some calls by policy, so all are held against the roles' actions at the end."""
    with local_stack(*arguments, **options) as running:
        yield running
        for function in running.spotfall.functions:
            lacking = set(running.actions_of(function)) - running.spotfall.granted(function)
            assert not lacking, f"{function} makes calls that its role lacks"


@pytest.fixture(scope="session")
def zipped(tmp_path_factory):
    """What `sam build` made, with the functions zipped once for all stacks."""
    folder = tmp_path_factory.mktemp("zipped")
    shutil.copy(ROOT / "samconfig.toml", folder)
    build = shutil.copytree(ROOT / BUILD, folder / BUILD, ignore=shutil.ignore_patterns("*Function"))
    for function in (ROOT / BUILD).glob("*Function"):
        with zipfile.ZipFile(build / f"{function.name}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
            packed.write(function / "bootstrap", "bootstrap")
    template = build / "template.yaml"
    template.write_text(re.sub(r"CodeUri: \w+Function", r"\g<0>.zip", template.read_text()))
    return folder


@pytest.fixture
def new_stack(tmp_path_factory, zipped):
    """Starts a stack for this test alone. By default it has a cluster that Spotfall has not adopted."""
    with contextlib.ExitStack() as running:

        def start(*parameters, name=CLUSTER, zones=ZONES, source=zipped, **options):
            folder = tmp_path_factory.mktemp(name)
            options.setdefault("deploy", create_stack if source == zipped else sam_deploy)
            stack = running.enter_context(audited_stack(folder, name, zones, *parameters, source=source, **options))
            return running.enter_context(contextlib.contextmanager(watched)(stack))

        yield start


@pytest.fixture
def stack(new_stack):
    return new_stack()


@pytest.fixture
def new_account(new_stack):
    """Makes an empty account for the cluster of a given name."""

    def start(name, *parameters):
        stack = new_stack("CreateNetwork=true", *parameters, name=name, zones=[*ZONES, "us-east-1c"])
        stack.use_the_deployments_network()
        return stack

    return start


@pytest.fixture(scope="session")
def with_an_adopted_cluster(tmp_path_factory):
    with audited_stack(tmp_path_factory.mktemp("adopted"), CLUSTER, ZONES) as running:
        spec = example("spec.yaml")
        spec["gpu_worker_groups"]["batch"] = {"instance_types": ["g5.xlarge"], "max_size": 1}
        running.adopt(spec)
        yield running


@pytest.fixture
def adopted(with_an_adopted_cluster):
    """It has a group in each launch mode. Shared, so only for tests that leave the spec and the fleet as they are."""
    with_an_adopted_cluster.spotfall.take_dead_letters()
    yield from watched(with_an_adopted_cluster)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A release archive of what has been built, unpacked outside the checkout."""
    folder = tmp_path_factory.mktemp("release")
    run([sys.executable, ROOT / "scripts/release.py", "--no-build", "--out", folder])
    [archive] = folder.glob("*.tar.gz")
    with tarfile.open(archive) as packed:
        packed.extractall(folder / "unpacked")
    [unpacked] = (folder / "unpacked").iterdir()
    return unpacked


@pytest.fixture(scope="module")
def from_the_release(tmp_path_factory, release):
    with audited_stack(tmp_path_factory.mktemp("released"), CLUSTER, ZONES, source=release) as running:
        yield running


@pytest.fixture
def released(from_the_release):
    """Shared by a module's tests, each of which puts it in the state that it needs."""
    yield from watched(from_the_release)
