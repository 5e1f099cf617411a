"""Seed-OSS: Qwen3-Coder's form, with tags of its own."""

from baton.services.gateway.reply.formats.base import Layout, ReasoningFormat, Tags, ToolFormat

FORMATS = [
    ToolFormat(
        name="seed_oss",
        template_hint="<seed:tool_call>",
        priority=2,
        layouts=(
            Layout(
                call="<seed:tool_call>\n<function={name}>\n{arguments}</function>\n</seed:tool_call>",
                separator="\n",
                syntax=Tags("<parameter={key}>{value}</parameter>\n"),
            ),
        ),
    ),
    ReasoningFormat(
        name="seed_oss",
        template_hint="</seed:think>",
        priority=1,
        start="<seed:think>",
        end="</seed:think>",
    ),
]
