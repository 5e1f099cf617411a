"""Updates of weights that the workers on one card share, on a stand-in for the card."""

from functools import partial

import pytest

from baton.engine.execution import startup
from baton.proto.errors import SetupError
from baton.services.common.shared_weights import stores
from baton.services.common.shared_weights.stores import MappedStore
from tests.engine import support
from tests.engine.weights.test_reloader import SMALL, scores, update
from tests.services.holder.test_stores import lend  # noqa: F401 (a fixture)
from tests.services.holder.test_up import up_on_a_card
from tests.services.worker.weights.support import PROMPT, expected


def test_nothing_is_written_under_a_worker_that_reads(lend, old, new, monkeypatch, tmp_path):  # noqa: F811
    def start(store):
        with monkeypatch.context() as patch:
            patch.setattr(support, "load_model", partial(startup.load_model, store=store))
            return support.make_engine(old, enable_prefix_caching=False, **SMALL)

    def resume(engine):
        reloader = engine.model.reloader
        return reloader.store.resume_reading(reloader.identity["target"])

    monkeypatch.setattr(stores, "_LOCK_SECONDS", 0.05)
    first, second = start(lend(old)), start(MappedStore(tmp_path / "offer"))
    before = scores(second)
    first.model.reloader.store.stop_reading()
    with pytest.raises(SetupError, match="still using"):
        update(first, new)
    assert scores(second) == before

    second.model.reloader.store.stop_reading()
    update(first, new)
    late = start(MappedStore(tmp_path / "offer"))
    assert [resume(each) for each in (first, second, late)] == [True, False, False]
    for each in (first, second, late):
        each.model.reloader.store.stop_reading()
    update(late, new)
    assert resume(late)
    assert scores(late) == scores(first) == scores(support.make_engine(new, **SMALL))


@pytest.mark.slow
def test_baton_up_updates_them_and_a_restarted_worker_catches_up(old, new, tmp_path):
    with up_on_a_card(old, tmp_path) as up:
        with up.http as http:
            answer = http.post("/update_weights_from_disk", json={"model_path": str(new)}).json()
        assert (len(answer["workers"]), answer["failed"]) == (2, {})
        assert up.tokens(PROMPT, 8) == expected(new)
        up.kill("decode-0")
        up.wait_for_lives(prefill=1, decode=2)
        assert up.tokens(PROMPT, 8) == expected(new)
