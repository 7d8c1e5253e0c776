import pytest

from tests.support.clusters import local_cluster


@pytest.fixture(scope="module")
def cluster(s3):
    """A head and two worker nodes of one CPU each. Each file gets its own, because some tests kill a node."""
    uploads_to_a_mock = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}  # HF_ENDPOINT is on loopback already.
    with local_cluster(s3.environment | uploads_to_a_mock) as about:
        yield about
