"""One layer of a decoder."""

from collections.abc import Callable

from torch import Tensor

from baton.models.attention import Attention
from baton.models.layers import Loader, Norm
from baton.models.mixture import MixtureMlp
from baton.models.mlp import Mlp
from baton.models.spec import ModelSpec


class Layer:
    """All of a layer but the norm before its attention."""

    def __init__(
        self, load: Loader, spec: ModelSpec, rotations: Tensor, inputs: int, index: int = 0
    ) -> None:
        names, window = spec.names, spec.windows[index] if spec.windows else 0
        self.attention = Attention(load / names.attention, spec, rotations, inputs, window)
        self._mlp_norm, self._parallel = Norm(load / names.mlp_norm, spec), spec.parallel
        self._mlp: Mlp | MixtureMlp
        if spec.mixture and index in spec.mixture.layers:
            self._mlp = MixtureMlp(load / names.mlp, spec, spec.mixture)
        else:
            self._mlp = Mlp(load / names.mlp, spec)
        self._after_attention = _adjustment(load, spec, names.attention_output_norm)
        self._after_mlp = _adjustment(load, spec, names.mlp_output_norm)

    def finish(
        self,
        attended: Tensor,
        residual: Tensor,
        adapters: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """All that follows attention, for the tokens at `keep` (None: all).

        The layer's output is the sum of the two results.
        """
        if keep is not None and adapters is not None:  # the tiles name tokens by their places
            x, residual = self.finish(attended, residual, adapters)
            return x.index_select(0, keep), residual.index_select(0, keep)
        if keep is not None:
            attended, residual = attended.index_select(0, keep), residual.index_select(0, keep)
        x = self._after_attention(self.attention.project(attended, adapters))
        if self._parallel:
            return x + self._mlp(self._mlp_norm(residual)[0], adapters), residual
        normed, residual = self._mlp_norm.for_product(x, residual, self._mlp.input_type(adapters))
        return self._after_mlp(self._mlp(normed, adapters)), residual


def _adjustment(load: Loader, spec: ModelSpec, norm_name: str) -> Callable[[Tensor], Tensor]:
    """What becomes of the output of attention or the MLP before it joins the residual."""
    if norm_name:
        norm = Norm(load / norm_name, spec)
        return lambda x: norm(x)[0]
    return lambda x: scaled(x, spec.residual_scale)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
