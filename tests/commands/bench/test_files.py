import gzip
import json

import pytest

from baton.bench.files import read_prompts, read_trace
from baton.proto.errors import SetupError

TEXTS = ["Qu'est-ce qu'un café?", "二\u2028行"]
ROWS = [{"prompt": text} for text in TEXTS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
REQUEST = {"timestamp": 5, "input_length": 600, "output_length": 3, "hash_ids": [0, 1]}
SAVES = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\t\n"),
    "no last newline": str.rstrip,
}


def write(path, content):
    data = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_prompts_read_the_same_however_saved(tmp_path, save):
    for name, content in {
        "a.txt": "\n".join(TEXTS) + "\n",
        "A.JSONL": LINES,
        "a.jsonl.gz": LINES,
        "lines.json": LINES,
        "array.json": json.dumps(TEXTS, indent=2),
        "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    }.items():
        prompts = read_prompts(write(tmp_path / name, save(content)))
        assert [p.messages for p in prompts] == [[{"role": "user", "content": t}] for t in TEXTS]


def test_the_fields_of_a_prompt(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    rows = [
        {"question": "Why?", "answer": "Because.", "prompt": None},
        {"messages": [*chat, {"role": "assistant", "content": "Because."}], "max_tokens": "7"},
    ]
    first, second = read_prompts(write(tmp_path / "a.json", json.dumps(rows)))
    assert (first.messages, first.max_tokens) == (chat[1:], None)
    assert (second.messages, second.max_tokens) == (chat, 7)


@pytest.mark.parametrize("lines", [False, True])
def test_sharegpt(tmp_path, lines):
    chats = ["system human gpt human gpt", "", "gpt", "gpt human bing"]
    rows = [{"conversations": [{"from": who, "value": who} for who in c.split()]} for c in chats]
    content = "\n".join(map(json.dumps, rows)) if lines else json.dumps(rows)
    whole, cut = read_prompts(write(tmp_path / "a.json", content))
    assert [m["role"] for m in whole.messages] == ["system", "user", "assistant", "user"]
    assert cut.messages == [{"role": "user", "content": "human"}]


def test_an_openai_batch(tmp_path):
    chat = [{"role": "user", "content": "Why?"}]
    bodies = [{"messages": chat, "max_tokens": 7}, {"prompt": "Why?"}]
    content = "\n".join(json.dumps({"custom_id": "a", "body": body}) for body in bodies)
    prompts = read_prompts(write(tmp_path / "a.jsonl", content))
    assert [(p.messages, p.max_tokens) for p in prompts] == [(chat, 7), (chat, None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "cut', "from line 4: not JSON"),
        ("a.jsonl", LINES + '{"input": "x"}', "line 3: expected `messages`"),
        ("a.json", '["x", 3]', "item 2: expected `messages`"),
        ("a.json", '{"messages": "x"}', r"line 1: .*\$.messages"),
        ("a.json", '{"prompt": "x", "max_tokens": -1}', r"line 1: .*\$.max_tokens"),
        ("a.json", '{"conversations": [{"from": "human"}]}', r"line 1: .*`value`"),
        ("a.json", "[" * 10**5, "not JSON"),
        ("a.txt", "\ufeff\r\n", "is empty"),
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "save it as UTF-8"),
        ("a.csv", "prompt\nx\n", "reads .txt"),
    ],
    ids=range(11),
)
def test_a_bad_prompt_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(SetupError, match=message):
        read_prompts(write(tmp_path / name, content))


def test_a_missing_or_cut_file(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    with pytest.raises(SetupError, match="No such file"):
        read_prompts(path)
    path.write_bytes(gzip.compress(LINES.encode())[:-9])
    with pytest.raises(SetupError, match="cannot read"):
        read_prompts(path)


def test_a_trace_is_put_in_order(tmp_path):
    rows = [REQUEST, REQUEST | {"timestamp": 2.5, "input_length": 513.0, "session": "a"}]
    trace = read_trace(write(tmp_path / "t.jsonl", "\r\n".join(map(json.dumps, rows))))
    assert [(r.timestamp, r.input_length) for r in trace] == [(2.5, 513), (5, 600)]


@pytest.mark.parametrize(
    "change",
    [{"timestamp": float("nan")}, {"input_length": 10**12}, {"hash_ids": [0, 1, 2]}],
    ids=str,
)
def test_a_bad_request_in_a_trace_is_named(tmp_path, change):
    path = write(tmp_path / "t.jsonl", f"{json.dumps(REQUEST)}\n{json.dumps(REQUEST | change)}")
    with pytest.raises(SetupError, match=f"line 2: .*{next(iter(change))}"):
        read_trace(path)
