"""Structured output and the other limits on tokens, through real workers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pytest
from huggingface_hub import InferenceClient
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from tests.services.gateway.support import CHAT, HELLO, both_ways, post, refusal
from tests.support.checkpoints import SMOL_135M, save_tiny_llama
from tests.support.cluster import Cluster


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


class Owner(BaseModel):
    pet: Pet


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items, **limits):
    return {"type": "array", "items": items, "maxItems": 3, **limits}


def text(**keywords):
    return {"type": "string", "maxLength": 24, **keywords}


AGE, FLAG = {"type": "integer", "minimum": 0, "maximum": 120}, {"type": "boolean"}
# Each bounds its length, so that a small model cannot run into max_tokens.
SCHEMAS = [
    record(name=text(), age=AGE),
    record(city=text(minLength=3), capital=FLAG),
    record(colour={"enum": ["red", "grün", "青", 7, None]}),
    record(kind={"const": "order"}, count=AGE | {"multipleOf": 5}),
    record(change={"type": "integer", "exclusiveMinimum": -9, "exclusiveMaximum": 0}),
    record(day=text(format="date")),
    record(address=text(format="ipv4")),
    record(id=text(format="uuid", maxLength=36)),
    record(code=text(pattern="^[A-Z]{2}-[0-9]{3}$")),
    record(nickname=text(type=["string", "null"])),
    record(value={"anyOf": [AGE, FLAG, array(FLAG)]}),
    record(value={"oneOf": [AGE, text()]}),
    record(level={"allOf": [AGE, {"minimum": 100}]}),
    record(outer=record(middle=record(inner=FLAG))),
    record(a=AGE, b=FLAG, c=text()) | {"required": ["b"]},
    record(**{'a "quoted" key': FLAG, "größe": AGE}),
    record(home={"$ref": "#/$defs/spot"}, work={"$ref": "#/$defs/spot"})
    | {"$defs": {"spot": record(x=AGE, y=AGE)}},
    array(record(item=text(), done=FLAG), minItems=2),
    array(array(AGE, minItems=1)),
    array(False, prefixItems=[text(), AGE, FLAG], minItems=3),
]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """With a token for each byte, a tool's description fills the usual tiny model's context."""
    model = save_tiny_llama(tmp_path_factory.mktemp("roomy"), max_position_embeddings=1024)
    with Cluster(model) as cluster:
        cluster.add_worker("prefill")
        cluster.add_worker("decode")
        cluster.wait_ready()
        yield cluster


def test_the_clients_parse_what_a_random_model_writes(roomy):
    chat = {"model": "", "messages": HELLO, "seed": 1}
    choices = roomy.openai.chat.completions.parse(**chat, response_format=Owner, n=2).choices
    assert [type(choice.message.parsed) for choice in choices] == [Owner, Owner]
    tools = [openai.pydantic_function_tool(Pet)]
    named = {"type": "function", "function": {"name": "Pet"}}
    with roomy.openai.chat.completions.stream(**chat, tools=tools, tool_choice=named) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Pet)
    grammar = {"type": "regex", "value": "[0-9]{4}"}
    generate = InferenceClient(roomy.url).text_generation
    digits = generate("Hi", grammar=grammar, return_full_text=False)
    assert re.fullmatch("[0-9]{4}", digits)
    *pieces, _eos = generate("Hi", grammar=grammar, stream=True)
    assert "".join(pieces) == digits


def test_anthropics_client_gets_a_forced_call_streamed_and_whole(roomy):
    tool = {
        "name": "pet",
        "input_schema": Pet.model_json_schema() | {"additionalProperties": False},
    }
    fields = {"model": "", "messages": HELLO, "max_tokens": 150, "extra_body": {"temperature": 0}}
    fields |= {"tools": [tool], "tool_choice": {"type": "tool", "name": "pet"}}
    with anthropic.Anthropic(base_url=roomy.url, api_key="unused", max_retries=0) as client:
        whole = client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            pieces = [event.partial_json for event in stream if event.type == "input_json"]
            streamed = stream.get_final_message()
    assert whole.stop_reason == streamed.stop_reason == "tool_use"
    assert whole.content[0].input == streamed.content[0].input == json.loads("".join(pieces))
    assert Pet(**whole.content[0].input)


def test_tokens_are_allowed_and_banned(tiny):
    fields = {"prompt": "Hi", "temperature": 0, "max_tokens": 4, "allowed_token_ids": [64, 65, 66]}
    bans = [{"token_ids": [64], "end": 2}, {"token_ids": [66], "start": 2}]
    assert both_ways(tiny, **fields, bad_words=["b"], banned_tokens=bans)[0]["text"] == "ccaa"
    assert "installed" in refusal(tiny, prompt="Hi", logits_processors=["missing"])["message"]


@pytest.mark.slow
def test_grammars_beside_plain_requests_across_a_failover(tiny_model):
    rows = array(record(ok=FLAG), minItems=12, maxItems=12)
    shapes = [{"guided_json": rows}, {"guided_regex": "(ab|cd){150}"}, {"ignore_eos": True}] * 2
    with Cluster(tiny_model) as cluster:
        flags = ["--speculate", "ngram", "--decode-steps", 4]
        workers = [cluster.add_worker(role, *flags) for role in ("prefill", "decode", "decode")]
        cluster.wait_ready()

        def begin(seed):
            fields = {"prompt": "Hi", "max_tokens": 480, "seed": seed, "stream": True}
            extra = shapes[seed] | {"return_trace": True}
            return cluster.openai.completions.create(model="", **fields, extra_body=extra)

        def finish(stream):
            *chunks, last = stream
            return "".join(chunk.choices[0].text for chunk in chunks), last.trace["failovers"]

        calm = [finish(begin(seed))[0] for seed in range(len(shapes))]
        with ThreadPoolExecutor(len(shapes)) as pool:
            streams = list(pool.map(begin, range(len(shapes))))
        assert sum(row["accepted_tokens"] for row in cluster.workers())
        workers[1].kill()
        workers[2].kill()
        texts, failovers = zip(*map(finish, streams), strict=True)
        assert all(sum(failovers[kind::3]) for kind in range(3)), failovers
        assert list(texts) == calm
        for each in texts[0::3]:
            Draft202012Validator(rows).validate(json.loads(each))
        assert all(re.fullmatch("(ab|cd){150}", each) for each in texts[1::3])
        cluster.wait_idle()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_200_sampled_answers_fit_their_20_schemas_with_speculation():
    with Cluster(SMOL_135M) as cluster:
        for role in ("prefill", "decode"):
            cluster.add_worker(role, "--speculate", "ngram")
        cluster.wait_ready()
        cluster.http.timeout = 900

        def count_valid(seed, schema):
            messages = [{"role": "user", "content": f"Make up JSON for {json.dumps(schema)}"}]
            shape = {"type": "json_schema", "json_schema": {"schema": schema}}
            fields = {"temperature": 1, "n": 10, "seed": seed, "max_tokens": 600}
            choices = post(cluster, CHAT, messages=messages, response_format=shape, **fields)[
                "choices"
            ]
            checker = Draft202012Validator(
                schema, format_checker=Draft202012Validator.FORMAT_CHECKER
            )
            for choice in choices:
                assert choice["finish_reason"] == "stop"
                checker.validate(json.loads(choice["message"]["content"]))
            return len(choices)

        with ThreadPoolExecutor(3) as pool:
            assert sum(pool.map(count_valid, range(20), SCHEMAS)) == 200
        rows = cluster.wait_idle()
        counts = {n: sum(row[n] for row in rows) for n in ("generated_tokens", "accepted_tokens")}
        print(counts)
        assert counts["accepted_tokens"]
