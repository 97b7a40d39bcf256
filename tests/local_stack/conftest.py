import os

import pytest
from harness.stack import local_stack
from harness.support import example, wait_for

# Before any client exists, so that no test can reach an account or a metadata service.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.pop("AWS_PROFILE", None)


@pytest.fixture(scope="session")
def whole_stack(tmp_path_factory):
    with local_stack(tmp_path_factory.mktemp("stack")) as running:
        yield running


@pytest.fixture
def stack(whole_stack):
    yield whole_stack
    # pytest shows this only for a test that failed.
    print(
        whole_stack.status("provisioning"), whole_stack.status("capacity"), *whole_stack.spotfall.logs()[-30:], sep="\n"
    )
    faults, whole_stack.face.faults = whole_stack.face.faults, []
    assert not faults, faults[0]


@pytest.fixture
def adopted(stack):
    """For tests that need an adopted cluster, whether or not the story of one has run before them."""
    if stack.status("provisioning").get("phase") != "ready":
        stack.face.cluster.tags.update([stack.spotfall.outputs["AdoptionTag"].split("=")])
        stack.face.cluster.authentication_mode = "API"
        stack.spotfall.specs.put_item(Item=example("spec.yaml"))
        wait_for("adoption", lambda: stack.status("provisioning").get("phase") == "ready", 120)
