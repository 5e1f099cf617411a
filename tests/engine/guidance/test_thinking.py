"""The thinking budget: where it ends a thought, and that it steers only near there."""

import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from baton.engine import engine as engine_module
from baton.engine.guidance.factory import GuideFactory
from baton.engine.guidance.thinking import ThoughtCloser
from baton.models.registry import load_spec
from baton.proto.sampling import ThinkingBudget
from tests.engine.speculation.test_speculation import engine_with
from tests.engine.support import DEVICES, generate, make_engine, request


def budget(position, closing=tuple(b"</t>"), is_open=False, may_recur=False):
    flags = {"is_open": is_open, "may_recur": may_recur}
    return ThinkingBudget(position=position, start="<t>", end="</t>", closing=closing, **flags)


@pytest.mark.parametrize(
    ("limit", "wanted", "written"),
    [
        (budget(5), "<t>abcdefghi", "<t>ab</t>ghi"),
        (budget(3), "\n<t>abcdef", "\n<t></t>ef"),
        (budget(4), "<t>éabcde", "<t>é</t>e"),
        (budget(0, is_open=True), "abcde", "</t>e"),
        (budget(9), "<t>a</t>bcdef", "<t>a</t>bcdef"),
        (budget(2), "No <t> here at all", "No <t> here at all"),
        (budget(11), "<t></t><t>abcdef", "<t></t><t>abcdef"),
        (budget(11, may_recur=True), "<t></t><t>abcdef", "<t></t><t>a</t>f"),
    ],
)
def test_where_a_thought_ends(limit, wanted, written):
    closer, output = ThoughtCloser(limit, bytes), []
    for byte in wanted.encode():
        output.append(closer.forced_token(output) or byte)
    assert bytes(output).decode() == written


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("speculation", ["off", "draft"])
def test_a_budget_holds_while_the_host_runs_ahead(
    deep_model, drafts, device, speculation, monkeypatch
):
    words, guides = (
        AutoTokenizer.from_pretrained(deep_model),
        GuideFactory(deep_model, load_spec(deep_model)),
    )
    closing = tuple(words.encode("</t>", add_special_tokens=False))
    limit, grammar = budget(40, closing, is_open=True), 'start: /[a-z]*/ "</t>" "done"'
    sampled = {"temperature": 1.0, "seed": 1, "thinking_budget": limit}
    engine = engine_with(
        speculation, deep_model, drafts, device=device, num_blocks=64, decode_steps=4
    )
    steered, steer = [], engine_module.steer

    def counted(step, *rest):
        steered.append(step)
        return steer(step, *rest)

    monkeypatch.setattr(engine_module, "steer", counted)
    (answer,) = generate(engine, request([1, 2], 120, **sampled), guides=guides)
    assert 0 < len(steered) < 60
    end = next(n for n in range(40, 49) if tuple(answer.tokens[n : n + 4]) == closing)

    plain = make_engine(deep_model, ahead=False, decode_steps=1)
    free, resumed, shaped = generate(
        plain,
        request([1, 2], 120, temperature=1.0, seed=1),
        request([1, 2], 120, output=answer.tokens[: end + 1], **sampled),
        request(
            [1, 2],
            120,
            grammar=LLMatcher.grammar_from_lark(grammar),
            ignore_eos=False,
            logit_bias={closing[0]: -100},
            **sampled,
        ),
        guides=guides,
    )
    assert free.tokens[:end] == answer.tokens[:end]
    assert resumed.tokens == answer.tokens[end + 1 :]
    assert words.decode(shaped.tokens[40:-1]) == "</t>done"
