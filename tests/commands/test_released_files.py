"""What release 0.1.0 wrote still opens, whole. Never regenerate these samples."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from baton.bench.results import read_results
from baton.engine.config import EngineConfig
from baton.offline import origin
from baton.offline.batch import run_batch
from baton.proto.errors import SetupError
from baton.services.gateway.telemetry.records import RequestRecord
from baton.settings import OfflineSettings

BENCH = """{"version": 1, "label": "a", "url": "http://127.0.0.1:8000", "model": "owner/model",
"load": "random, 8 in, 4 out", "settings": {"load": "random", "prompts": null, "requests": 2},
"objectives": {"max_ttft_ms": 1000.0, "max_tpot_ms": null, "max_gap_ms": null},
"runs": [{"level": {"pacing": "concurrency", "value": 1}, "seconds": 0.141, "completed": 2,
"failed": 0, "errors": {}, "short": 0, "uncounted": 0, "input_tokens": 18, "cached_tokens": 0,
"output_tokens": 8, "requests_per_s": 14.17, "output_tokens_per_s": 56.7, "goodput_per_s": 14.17,
"ttft_ms": {"mean": 50.363, "p50": 50.363, "p90": 65.908, "p99": 69.405, "max": 69.794},
"tpot_ms": {"mean": 6.722, "p50": 6.722, "p90": 12.054, "p99": 13.253, "max": 13.387},
"gap_ms": {"mean": 13.325, "p50": 14.427, "p90": 16.653, "p99": 17.154, "max": 17.209},
"latency_ms": {"mean": 70.53, "p50": 70.53, "p90": 70.979, "p99": 71.08, "max": 71.091},
"client_late_ms": 3.019, "conversations": 2, "drain_seconds": 0.07}]}"""
LOG_LINE = """{"version":1,"route":"/v1/completions","status":200,"seconds":{"total":0.040488},
"id":"b08649ce21862023642193f167259510","workers":["prefill-58f43710","decode-274f1d94"],
"worker":"decode-274f1d94","source":"prefill-58f43710","lender":null,"reason":"load","failovers":0,
"migrations":0,"prompt_tokens":20,"cached_tokens":0,"completion_tokens":6,"ended":1798677466.85}"""
BATCH_REQUEST = (
    '{"custom_id": "1", "method": "POST", "url": "/v1/completions",'
    ' "body": {"prompt": "Hello", "max_tokens": 2}}\n'
)
# The id is the one that 0.1.0 gives that request, for the hub's owner/model at commit 000…0.
BATCH_ANSWER = (
    '{"id":"batch_req_12d89e32a87703b19e6f6e572","custom_id":"1",'
    '"response":{"status_code":200,"request_id":"7985","body":{}},"error":null}\n'
)


def test_bench_results_keep_every_field(tmp_path):
    (path := tmp_path / "bench.json").write_text(BENCH)
    stored, read = json.loads(BENCH), msgspec.to_builtins(read_results(path))
    (stored_run,), (read_run,) = stored.pop("runs"), read["runs"]
    assert stored.items() <= read.items()
    assert stored_run.items() <= read_run.items()


def test_the_request_log_keeps_its_fields_and_their_types():
    record = msgspec.json.decode(LOG_LINE, type=RequestRecord)
    assert json.loads(LOG_LINE).items() <= msgspec.to_builtins(record).items()


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Runs the batch again over these answers, and checks that they are left as they were."""
    checkpoint = SimpleNamespace(commit="0" * 40)
    monkeypatch.setattr(origin, "fetch_checkpoint", lambda *_, **__: checkpoint)
    source, target = tmp_path / "requests.jsonl", tmp_path / "answers.jsonl"
    source.write_text(BATCH_REQUEST)

    def run(answers):
        target.write_text(answers)
        try:
            run_batch("owner/model", source, target, OfflineSettings(), EngineConfig())
        finally:
            assert target.read_text() == answers

    return run


def test_a_finished_batch_is_recognised(resume):
    resume(BATCH_ANSWER)


def test_a_batch_of_a_later_version_is_refused(resume):
    with pytest.raises(SetupError, match="name another --output-file"):
        resume(BATCH_ANSWER.replace("batch_req_1", "batch_req_2"))
