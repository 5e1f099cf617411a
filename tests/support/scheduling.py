"""How `--dist loadfile` deals the tests to xdist's workers."""

from xdist.scheduler import LoadFileScheduling

# The tests in each of these folders share processes, which every worker would have to start.
_UNDIVIDED = ("tests/services/gateway/", "tests/kv_transfer/")
# These tests spend much of their time waiting for servers. The others compute.
_WAITING = ("tests/services/", "tests/kv_transfer/", "tests/commands/")


class Scheduling(LoadFileScheduling):
    """Half of the workers, rounded down, prefer tests that compute while the others wait."""

    def _split_scope(self, nodeid):
        folder = next(filter(nodeid.startswith, _UNDIVIDED), None)
        return folder or super()._split_scope(nodeid)

    def _assign_work_unit(self, node):
        waits = self.nodes.index(node) >= len(self.nodes) // 2
        if scope := next((s for s in self.workqueue if s.startswith(_WAITING) == waits), None):
            self.workqueue.move_to_end(scope, last=False)
        super()._assign_work_unit(node)
