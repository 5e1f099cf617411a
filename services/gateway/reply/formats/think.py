"""DeepSeek-R1 and Qwen3: `<think>...</think>` before the answer."""

from baton.services.gateway.reply.formats.base import ReasoningFormat

FORMAT = ReasoningFormat(name="think", start="<think>", end="</think>")
