"""A number format that Baton lacks, added as one `LinearMethod`."""

from dataclasses import replace

import torch

from baton.kernels.linear.quantized import Quantized, dense
from baton.models.quantization.formats import METHODS
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import Scheme
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.quantization.formats import write
from tests.models.support import assert_logprobs_match


class Cubes(LinearMethod):
    """A weight is the cube of a scaled code, which no built-in product computes."""

    @classmethod
    def from_config(cls, keys):
        return cls((Scheme("int8", 0, 0),))

    def read(self, module):
        if not module.has("roots"):
            return None
        scales, groups = torch.full((module.outputs, 1), 0.01), torch.zeros(module.inputs).long()
        return module.matrix(module.byte_codes("roots"), scales, 0 * scales, groups, 8)

    def products(self, kernels):
        def linear(x, weight, bias):
            assert isinstance(weight, Quantized)
            return torch.nn.functional.linear(x, dense(weight) ** 3, bias)

        def gated_linear(x, weight):
            return kernels.activate(linear(x, weight, None), "silu", True)

        return replace(kernels, pack_weight=lambda m: m, linear=linear, gated_linear=gated_linear)


def test_a_method_owns_its_format_from_config_to_product(tiny_model, tmp_path, monkeypatch):
    def writer(module, weight):
        roots = (100 * weight.sign() * weight.abs() ** (1 / 3)).round()
        return {"roots": roots.to(torch.int8)}, (roots / 100) ** 3

    monkeypatch.setitem(METHODS, "cubes", Cubes)
    model, plain = write(tiny_model, tmp_path, {"quant_method": "cubes"}, writer)
    prompt = random_prompt(40, 0)
    (answer,) = generate(make_engine(model), request(prompt, 4, logprobs=0))
    assert_logprobs_match(plain, prompt, answer.tokens, [s.value for s in answer.logprobs])
