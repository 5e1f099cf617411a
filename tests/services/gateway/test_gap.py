"""The objective for gaps reaches the workers with each job."""

import pytest

from tests.services.gateway.support import scripted_cluster


@pytest.mark.parametrize(
    ("flags", "seconds"), [((), None), (("--max-gap-ms", 30), 0.03), (("--balance-roles",), 0.1)]
)
def test_a_job_names_the_gap(tiny_model, flags, seconds):
    with scripted_cluster(tiny_model, *flags) as cluster:
        cluster.worker.script = cluster.encode("a")
        body = {"prompt": "a", "max_tokens": 1}
        cluster.http.post("/v1/completions", json=body).raise_for_status()
        assert cluster.worker.requests[-1].max_gap_seconds == seconds
