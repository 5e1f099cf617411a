"""The disk tier of one rank: every kind of state, bad files, and bad disks."""

import dataclasses
import errno
import os
import shutil
import threading

import pytest

from baton.kv_transfer.disk import folder as folder_module
from baton.kv_transfer.disk.files import EntryFile, root_in
from baton.kv_transfer.disk.folder import Folder
from baton.proto.errors import SetupError
from baton.services.worker.disk import writer
from tests.engine.support import DEVICES, random_prompt, record_drafts
from tests.services.worker.disk.support import Rig, assert_same, entries_in
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import wait_for

PROMPT = random_prompt(600, 0)  # three entries
WHOLE = 592


@pytest.fixture(autouse=True)
def _quick_scans(monkeypatch):
    monkeypatch.setattr(folder_module, "SCAN_SECONDS", 0.2)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def stored(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return folder, Rig(tiny_model, folder).store(PROMPT)


@pytest.fixture
def expected(stored, tmp_path):
    """The answer to `PROMPT`, whose entries are now in `tmp_path`."""
    shutil.copytree(stored[0], tmp_path, dirs_exist_ok=True)
    return stored[1]


def by_position(folder):
    return sorted(entries_in(folder), key=lambda path: EntryFile.at(path).entry.start)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case",
    ["gpt_oss", "qwen3_next"]
    + [
        pytest.param(case, marks=pytest.mark.slow)
        for case in ("mistral", "llama4_text", "gemma4_text", "deepseek_v3", "mamba2", "jamba")
    ],
)
def test_each_kind_of_state_serves_the_next_turn_after_a_restart(saved, tmp_path, case, device):
    model, first = saved(case), random_prompt(300, 0)
    settings = {"device": device, "max_model_len": 400}
    before = Rig(model, tmp_path, **settings)
    reply = before.store(first, 24).tokens
    turns = [first + reply + random_prompt(9, 1), first[:-10] + random_prompt(30, 2)]
    for prompt, cached in zip(turns, (320, 272), strict=True):
        after = Rig(model, tmp_path, block_size=16, **settings)
        assert sum(after.listed.values()) == 320 // 16
        after.engine.on_turn = lambda seq, turn: None  # so that it adds nothing
        answer = after.answer(prompt, n=2)
        assert answer.cached >= cached
        assert after.engine.load().prefill_tokens == len(prompt) - answer.cached
        cold = Rig(model, tmp_path / str(cached), **settings).answer(prompt, n=2)
        assert_same(answer, cold)
        seq, again = after.submit(prompt, n=2)
        assert seq.source is None  # what was read is now in memory
        after.until(lambda: not list(after.engine.queues))  # noqa: B023
        assert_same(again, cold)
        after.settle()


@pytest.mark.parametrize("name", ["draft", "eagle-3"])
def test_a_draft_need_not_read_the_prompt_again(deep_model, drafts, tmp_path, name):
    (kind, draft), prompt = drafts[name], PROMPT[:300]
    settings = {"speculate": kind, "draft_model": str(draft.folder), "max_model_len": 400}
    expected = Rig(deep_model, tmp_path, **settings).store(prompt, 6)
    rig = Rig(deep_model, tmp_path, **settings)
    verified, (seq, answer) = record_drafts(rig.engine), rig.submit(prompt, 6)
    rig.until(lambda: seq.source is None)
    assert seq.num_draft_computed_tokens >= 288
    rig.until(lambda: seq.done)
    assert_same(answer, expected)
    assert verified
    for tokens, drafted in verified:
        assert drafted == draft.drafts(tokens, len(drafted))


def test_another_block_size_and_a_prompt_that_leaves_an_entry(tiny_model, tmp_path, expected):
    rig, branch = Rig(tiny_model, tmp_path, block_size=64), PROMPT[:400] + random_prompt(40, 1)
    answer = rig.answer(branch)
    assert answer.cached == 384
    assert_same(answer, Rig(tiny_model, tmp_path / "cold").answer(branch))
    assert_same(answer := rig.answer(PROMPT), expected)
    assert answer.cached == 576


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_that_have_moved_to_the_host_tier_are_written(tiny_model, tmp_path, device):
    rig = Rig(
        tiny_model, tmp_path, device=device, num_blocks=40, max_model_len=640, host_cache_gb=0.01
    )
    turns, add = [], rig.engine.on_turn
    rig.engine.on_turn = lambda *turn: turns.append(turn)
    expected = rig.answer(PROMPT)
    rig.answer(random_prompt(300, 1))
    hosted = [key in rig.engine.cache.groups[0].host_pool for key in zip(turns[0][1].hashes)]
    assert hosted.index(True) % 16  # so that one entry has blocks of both tiers
    add(*turns[0])
    rig.settle()
    assert_same(answer := Rig(tiny_model, tmp_path, device=device).answer(PROMPT), expected)
    assert answer.cached == WHOLE


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def swap_payload(path, other):
    """The other entry has the same size, and its checksum fits its own bytes."""
    size = EntryFile.at(path).entry.size + 16
    path.write_bytes(path.read_bytes()[:-size] + other.read_bytes()[-size:])


DAMAGE = {
    "a flipped bit": lambda path, other: flip(path, 5000),
    "a flipped checksum": lambda path, other: flip(path, -1),
    "another entry's payload": swap_payload,
    "another entry": lambda path, other: shutil.copy(other, path),
    "torn": lambda path, other: os.truncate(path, 5000),
    "empty": lambda path, other: os.truncate(path, 0),
    "zeros": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path, other: path.unlink(),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("is_running", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_a_miss_and_is_written_again(
    tiny_model, tmp_path, expected, damage, is_running
):
    first, second, _ = by_position(tmp_path)
    rig = is_running and Rig(tiny_model, tmp_path)
    DAMAGE[damage](second, first)
    rig = rig or Rig(tiny_model, tmp_path)
    assert_same(answer := rig.store(PROMPT), expected)
    assert answer.cached == 256
    rig.store(PROMPT)  # the first turn may have ended before the folder forgot the entry
    assert_same(answer := Rig(tiny_model, tmp_path).answer(PROMPT), expected)
    assert answer.cached == WHOLE


@pytest.mark.parametrize("at", [7, 40, 100])  # the version, and within the header
def test_another_version_or_a_corrupt_header_is_a_miss(tiny_model, tmp_path, expected, at):
    flip(by_position(tmp_path)[0], at)
    assert_same(answer := Rig(tiny_model, tmp_path).answer(PROMPT), expected)
    assert answer.cached == 0


def test_other_weights_types_and_salts_miss(tiny_model, tmp_path, expected):
    other = save_tiny_llama(tmp_path / "model", seed=1, max_position_embeddings=1024)
    assert Rig(other, tmp_path).answer(PROMPT).cached == 0
    assert Rig(tiny_model, tmp_path, kv_cache_dtype="fp8").answer(PROMPT).cached == 0
    rig = Rig(tiny_model, tmp_path)
    assert rig.answer(PROMPT, cache_salt="another key").cached == 0
    assert rig.answer(PROMPT, prompt_logprobs=0).cached == 0


def test_nothing_older_is_served_once_the_weights_have_changed(tiny_model, tmp_path, expected):
    rig = Rig(tiny_model, tmp_path)
    seq, early = rig.submit(PROMPT)
    assert seq.source
    rig.engine.model = dataclasses.replace(rig.engine.model, fingerprint="new")
    rig.engine.cache.reset()
    rig.until(lambda: seq.done)
    assert (early.outputs[0].cached_tokens, rig.answer(PROMPT[:100]).cached) == (0, 0)
    rig.settle()
    assert (sum(rig.listed.values()), len(entries_in(tmp_path))) == (6, 4)


def test_clearing_deletes_the_entries(tiny_model, tmp_path, expected):
    rig = Rig(tiny_model, tmp_path)
    rig.tier.clear()
    assert rig.submit(PROMPT)[0].source is None
    wait_for(lambda: not (entries_in(tmp_path) or any(rig.listed.values())))


def test_workers_share_a_folder_and_its_limit(tiny_model, tmp_path, expected):
    limit = sum(path.stat().st_size for path in entries_in(tmp_path)) * 5 // 2
    one, other = (Rig(tiny_model, tmp_path, limit) for _ in range(2))
    second, third = random_prompt(600, 1), random_prompt(600, 2)
    answer = one.store(second)
    wait_for(lambda: sum(other.listed.values()) == 2 * WHOLE // 16)
    assert_same(shared := other.store(second), answer)
    assert (shared.cached, other.store(PROMPT).cached) == (WHOLE, WHOLE)
    one.store(third)
    assert sum(path.stat().st_size for path in entries_in(tmp_path)) <= limit
    # The least recently used prompt has lost its end.
    rig = Rig(tiny_model, tmp_path)
    assert [rig.answer(each).cached for each in (PROMPT, third, second)] == [WHOLE, WHOLE, 256]


def test_only_the_owner_has_access(tiny_model, tmp_path):
    umask = os.umask(0)
    try:
        Rig(tiny_model, tmp_path).store(PROMPT)
    finally:
        os.umask(umask)
    paths = [root_in(tmp_path), *root_in(tmp_path).rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o700, 0o600}
    root_in(tmp_path).chmod(0o755)
    with pytest.raises(SetupError, match="chmod 700"):
        Folder(str(tmp_path), 1)
    with pytest.raises(SetupError, match="cannot use --disk-cache-dir"):
        Folder(str(entries_in(tmp_path)[0]), 1)


@pytest.fixture
def hang(monkeypatch):
    """Makes a method of `EntryFile` wait until the returned event is set."""
    go = threading.Event()

    def patch(name, when=lambda file: True):
        method = getattr(EntryFile, name)

        def slow(file, *args):
            assert not when(file) or go.wait(60)
            return method(file, *args)

        monkeypatch.setattr(EntryFile, name, slow)
        return go

    yield patch
    go.set()


def test_a_disk_that_takes_nothing_holds_no_block(tiny_model, tmp_path, hang, monkeypatch):
    monkeypatch.setattr(writer, "STAGED_BYTES", 1)
    go, rig = hang("write"), Rig(tiny_model, tmp_path, num_blocks=40, max_model_len=640)
    answers = [rig.answer(random_prompt(600, seed)) for seed in range(3)]  # each takes the pool
    rig.until(lambda: not any(rig.engine.cache.num_held))
    assert not entries_in(tmp_path)
    go.set()
    rig.settle()
    after = Rig(tiny_model, tmp_path)
    for seed, cached in enumerate((256, 32, WHOLE)):  # what was evicted meanwhile is lost
        assert_same(answer := after.answer(random_prompt(600, seed)), answers[seed])
        assert answer.cached == cached


def test_a_read_that_hangs_is_given_up_and_not_tried_again(tiny_model, tmp_path, expected, hang):
    go = hang("read", lambda file: file.entry.start > 0)
    rig = Rig(tiny_model, tmp_path, prefill_rate=2000)
    seq, answer = rig.submit(PROMPT)
    other, _ = rig.submit([1, 2, 3], 2)
    rig.until(lambda: other.done and seq.done)
    assert answer.outputs[0].cached_tokens == 256
    assert_same(answer, expected)
    rig.settle()
    go.set()  # the late read must not reach the blocks
    assert_same(rig.answer(PROMPT), expected)
    rig.engine.cache.reset()
    assert rig.submit(PROMPT)[0].source is None


def test_a_cancelled_read_frees_its_blocks_without_the_disk(tiny_model, tmp_path, expected, hang):
    go, rig = hang("read"), Rig(tiny_model, tmp_path, num_blocks=40, max_model_len=640)
    seq, _ = rig.submit(PROMPT)
    rig.until(lambda: seq.source.begun)
    seq.source.close()
    rig.engine.cancel(seq.job)
    first = rig.answer(other := random_prompt(600, 1))  # in the same blocks
    go.set()
    rig.settle()
    assert_same(rig.answer(other), first)


def test_a_full_disk_makes_room_and_serves_on(tiny_model, tmp_path, expected, monkeypatch, caplog):
    def full(file, path, pieces):
        path.write_bytes(b"a start")
        raise OSError(errno.ENOSPC, "No space left on device")

    rig = Rig(tiny_model, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(EntryFile, "write", full)
        patch.setattr(writer, "RETRY_SECONDS", 0)
        rig.store(other := random_prompt(100, 1))
    assert "No space left" in caplog.text
    assert not list((root_in(tmp_path) / "tmp").iterdir())
    wait_for(lambda: len(entries_in(tmp_path)) == 2)
    rig.store(other)
    assert Rig(tiny_model, tmp_path).answer(other).cached == 96


def test_the_folder_may_be_deleted_at_any_time(tiny_model, tmp_path, expected, monkeypatch):
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0)
    rig = Rig(tiny_model, tmp_path)
    shutil.rmtree(root_in(tmp_path))
    for _ in range(2):
        assert_same(rig.store(PROMPT), expected)
    assert Rig(tiny_model, tmp_path).answer(PROMPT).cached == WHOLE
