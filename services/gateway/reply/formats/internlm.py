"""InternLM 2, whose own template shows no tools."""

from baton.services.gateway.reply.formats.base import Layout, ToolFormat

FORMATS = [
    ToolFormat(
        name="internlm",
        template_hint=r"<\|action_start\|>",
        token_hint="<|action_start|>",
        priority=1,
        layouts=tuple(
            Layout(
                call="<|action_start|>" + space + "<|plugin|>\n{object}<|action_end|>",
                arguments_key="parameters",
            )
            for space in ("", " ")
        ),
    )
]
