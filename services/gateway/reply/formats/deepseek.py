"""DeepSeek V3 and R1, and V3.1, whose calls have no code fence."""
# ruff: noqa: RUF001

from baton.services.gateway.reply.formats.base import Layout, ToolFormat

_BEGIN, _END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL = "<｜tool▁call▁begin｜>%s<｜tool▁call▁end｜>"

FORMATS = [
    ToolFormat(
        name="deepseek_v3",
        template_hint=f"(?s){_BEGIN}.*```json",
        priority=2,
        layouts=(
            Layout(
                opening=_BEGIN,
                call=_CALL % "function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```",
                separator="\n",
                closing=_END,
            ),
        ),
    ),
    ToolFormat(
        name="deepseek_v31",
        template_hint=_BEGIN,
        priority=1,
        layouts=(
            Layout(opening=_BEGIN, call=_CALL % "{name}<｜tool▁sep｜>{arguments}", closing=_END),
        ),
    ),
]
