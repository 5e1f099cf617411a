"""Gateways and workers of different releases mix, so a rename must not change the wire."""

import pytest

from baton.proto import control, directory, sampling

# As 0.1.0 has them. A struct may gain fields at its end.
TAGS = {"Generate", "Lend", "Operate", "Cancel", "Recall", "Ping", "Drain", "SetRole"}
TAGS |= {"Report", "Status"}
MAPS = {
    control.Generate: "job prompt params output choices source destination prefix_from head_start"
    " admitted checksum",
    control.Lend: "job tokens destination scope",
    control.AdminJob: "job chore adapter",
    control.Cancel: "job choice",
    control.Recall: "job",
    control.Ping: "jobs",
    control.Drain: "worker",
    control.SetRole: "role worker",
    control.Report: "outputs ended",
    control.KvRoute: "way error bytes_per_s",
    control.Load: "running waiting queued_tokens blocks_total blocks_held blocks_quarantined"
    " prefill_rate transfer_rate kv_routes prefill_tokens device_hit_tokens host_hit_tokens"
    " borrowed_tokens generated_tokens preemptions kv_bytes_received draft_tokens accepted_tokens"
    " drafted_by_position accepted_by_position dropped_frames",
    control.Status: "worker state load unknown_jobs role rows queue adapters",
    sampling.SamplingParams: "max_tokens min_tokens seed temperature top_k top_p min_p"
    " repetition_penalty presence_penalty frequency_penalty logit_bias stop_token_ids ignore_eos"
    " logprobs prompt_logprobs priority cache_salt adapter embed grammar allowed_token_ids bans"
    " typical_p processors",
    directory.WorkerInfo: "id role address pid tp pp protocol model config_digest fingerprint"
    " vocab_size max_model_len block_size slides version kv_addresses",
}
ARRAYS = {
    control.Output: "job choice position tokens finish logprobs cached_tokens prompt_logprobs"
    " stages embedding",
    control.Ended: "job error message sent_tokens intact",
    sampling.Ban: "tokens start end",
    sampling.Processor: "name arguments",
    sampling.Adapter: "source commit digest",
    sampling.Logprob: "value top_ids top_values",
}


def test_every_released_tag_is_still_understood():
    messages = (control.ToWorker | control.FromWorker).__args__
    assert {each.__struct_config__.tag for each in messages} >= TAGS


@pytest.mark.parametrize("struct", MAPS)
def test_fields_keep_their_names(struct):
    assert not struct.__struct_config__.array_like
    assert set(struct.__struct_encode_fields__) >= set(MAPS[struct].split())


@pytest.mark.parametrize("struct", ARRAYS)
def test_fields_keep_their_positions(struct):
    released = tuple(ARRAYS[struct].split())
    assert struct.__struct_config__.array_like
    assert struct.__struct_encode_fields__[: len(released)] == released
