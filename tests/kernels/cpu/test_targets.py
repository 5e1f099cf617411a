"""The kernels that Arm gets also run on x86-64 with AVX. Here they do, and are compiled for Arm."""

import llvmlite.binding as llvm
import pytest

from baton.kernels.cpu import (
    attention,
    compiler,
    elementwise,
    integer_products,
    products,
    rows,
    sampling,
    threads,
    unpack,
)
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.kernels.cpu.test_products import FORMS, check, make
from tests.support.oracle import greedy_tokens

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not compiler.host().has("avx2"), reason="the code must run here"),
]
ARM = {"arm64-apple-darwin": "apple-m1", "aarch64-unknown-linux-gnu": "generic"}


@pytest.fixture
def sources(monkeypatch):
    """The IR of every kernel that is used, for a processor without x86's own intrinsics."""
    found, parse = [], llvm.parse_assembly
    monkeypatch.setattr(llvm, "parse_assembly", lambda text: found.append(text) or parse(text))
    for module in (attention, compiler, integer_products, products, unpack):
        monkeypatch.setattr(module, "host", lambda: compiler.Target("x86-64", "+avx,+fma,+f16c"))
    monkeypatch.setattr(compiler, "is_supported", lambda: True)
    modules = attention, elementwise, products, rows, sampling, threads
    caches = [v for module in modules for v in vars(module).values() if hasattr(v, "cache_clear")]
    for cache in caches:
        cache.cache_clear()
    yield found
    for cache in caches:
        cache.cache_clear()


def test_kernels_compile_for_arm(sources, tiny_model, monkeypatch):
    prompt = random_prompt(40, 0)
    (answer,) = generate(make_engine(tiny_model), request(prompt, 4))
    assert answer.tokens == greedy_tokens(tiny_model, prompt, 4)
    for form in FORMS:
        check(make(form), (1, 10))
    monkeypatch.undo()
    assert len(sources) > 2 * len(FORMS)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for triple, name in ARM.items():
        machine = llvm.Target.from_triple(triple).create_target_machine(name, jit=True)
        for source in sources:
            assert "llvm.x86" not in source
            module = llvm.parse_assembly(source)
            module.triple = triple
            assert machine.emit_object(module)
