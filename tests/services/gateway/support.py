import contextlib
import json

from anyio.from_thread import start_blocking_portal
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from tests.services.gateway.scripted import ScriptedWorker
from tests.support.checkpoints import CONTEXT, EOS
from tests.support.cluster import Cluster, wait_for

API_KEY, ADMIN_KEY = "user-key", "admin-key"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
AGENT_TEMPLATE = """\
{% for tool in tools or [] %}[offer] {{ tool.function | tojson }}
{% endfor %}
{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}] {{ m.reasoning_content }}{{ m.content }}
{% for call in m.tool_calls %}<tool_call>{{ call.id }} {{ call.function | tojson }}</tool_call>
{% endfor %}
{% endfor %}
{% if add_generation_prompt %}[assistant] {{ opening }}{% endif %}
{% if enable_thinking is false %}<think></think>{% endif %}"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Today's", "parameters": CITY}
# What the model says in one turn of an agent's loop, and the prompt of the next, in every protocol.
AGENT_TURN = (
    "<think>\nTwo cities.\n</think>\n\nI will look.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


def prompt_after_turn(first_id, second_id):
    call = '<tool_call>%s {"name": "weather", "arguments": {"city": "%s"}}</tool_call>\n'
    return (
        f"[offer] {json.dumps(WEATHER)}\n[system] Be brief\n[user] Hello\n"
        "[assistant] Two cities.I will look.\n"
        f"{call % (first_id, 'Köln')}{call % (second_id, 'Oslo')}"
        f"[tool{first_id}] Rain\n[tool{second_id}] Rain\n[assistant] "
    )


class ScriptedCluster(Cluster):
    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def say(self, text, *, end=True):
        self.worker.script = self.encode(text) + [EOS] * end

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.worker.requests[-1].prompt, skip_special_tokens=False)

    @contextlib.contextmanager
    def fresh(self):
        self.worker.reset()
        yield
        wait_for(lambda: not self.worker.open_jobs, 10, lambda: "a job was left running")
        assert "Traceback" not in self.gateway.log()


@contextlib.contextmanager
def scripted_cluster(model, *flags, context=CONTEXT, **info):
    with ScriptedCluster(model, flags) as cluster, start_blocking_portal() as portal:
        cluster.tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
        cluster.http.headers["Authorization"] = f"Bearer {API_KEY}"
        size = cluster.tokenizer.get_vocab_size()
        cluster.worker = ScriptedWorker(
            cluster, EOS, vocab_size=size, max_model_len=context, **info
        )
        with portal.wrap_async_context_manager(cluster.worker):
            wait_for(lambda: cluster.http.get("/ready").is_success)
            yield cluster


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def post(cluster, path=COMPLETIONS, **body):
    response = cluster.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def events(cluster, path=COMPLETIONS, **body):
    """The data of each event of a stream. `[DONE]` stays a string."""
    response = cluster.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.content.isascii()
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else strict_json(line) for line in lines]


def both_ways(cluster, **body):
    """The choices of a completion, which must be the same streamed and whole."""
    whole = post(cluster, **body, return_token_ids=True)
    *chunks, last, done = events(
        cluster, **body, return_token_ids=True, stream_options={"include_usage": True}
    )
    assert (last["choices"], done) == ([], "[DONE]")
    for name in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert last["usage"][name] == whole["usage"][name]
    for choice in whole["choices"]:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(c["text"] for c in own) == choice["text"]
        assert [token for c in own for token in c["token_ids"]] == choice["token_ids"]
        reasons = [c["finish_reason"] for c in own]
        assert reasons == [None] * (len(own) - 1) + [choice["finish_reason"]]
    return whole["choices"]


def refusal(cluster, path=COMPLETIONS, **body):
    """The error of a request that must get a 400."""
    response = cluster.http.post(path, json=body)
    assert response.status_code == 400, response.text
    assert response.headers["content-type"] == "application/json"
    return response.json()["error"]


def metric(cluster, name, **labels):
    """The sum of the series that have these labels, or None if there is none."""
    families = text_string_to_metric_families(cluster.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    return sum(values) if values else None
