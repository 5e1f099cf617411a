import psutil
import pytest

from tests.support.cluster import Cluster, wait_for


@pytest.mark.slow
def test_the_rendezvous_file_lives_as_long_as_the_worker(tiny_model, tmp_path, monkeypatch):
    """NCCL reads it when a group or a pair of ranks is first used, which may be long after."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with Cluster(tiny_model) as cluster:
        workers = [cluster.add_worker("both", "--tensor-parallel-size", 2) for _ in range(3)]
        cluster.wait_ready()
        assert len(list(tmp_path.glob("baton-*/ranks"))) == 3

        stopped, killed, bereft = workers
        psutil.Process(bereft.pid).children()[0].kill()
        killed.kill()
        assert stopped.stop() == 0
        wait_for(lambda: not list(tmp_path.glob("baton-*/ranks")))
