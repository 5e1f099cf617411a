"""DeepSeek, Qwen, GLM and most others: `<think>…</think>` before the answer."""

from baton.services.gateway.reply.formats.base import ReasoningFormat

THINK = ReasoningFormat(
    name="think",
    aliases=(
        *(
            "deepseek_r1",
            "deepseek_v3",
            "deepseek_v4",
            "glm45",
            "glm47",
            "holo2",
            "kimi_k2",
            "mimo",
        ),
        *("minimax_m2", "minimax_m2_append_think", "nano_v3", "nemotron_v3", "olmo3"),
        *("poolside_v1", "qwen3", "step3", "step3p5", "super_v3"),
    ),
    template_hint="</think>",
    token_hint="</think>",
    start="<think>",
    end="</think>",
)
FORMATS = [THINK]
