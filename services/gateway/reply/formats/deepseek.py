"""DeepSeek V3 and R1; V3.1, whose calls have no code fence; and DSML, from V3.2 on."""
# ruff: noqa: RUF001

from baton.services.gateway.reply.formats.base import Layout, Tags, ToolFormat

_BEGIN, _END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL = "<｜tool▁call▁begin｜>%s<｜tool▁call▁end｜>"


def _dsml(name: str, template_hint: str, priority: int, calls: str, space: str = "") -> ToolFormat:
    """The format of one version of DSML.

    Versions differ in the name of the outer tag, and in a space before each name.
    """
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    argument = start + 'parameter name="{key}" string="{is_string}">{value}' + end + "parameter>\n"
    layout = Layout(
        opening=f"{start}{calls}>\n",
        call=start + 'invoke name="{name}">\n{arguments}' + end + "invoke>\n",
        closing=f"{end}{calls}>",
        syntax=Tags(argument),
    )
    return ToolFormat(name=name, template_hint=template_hint, priority=priority, layouts=(layout,))


FORMATS = [
    _dsml("deepseek_v32", "(?s)｜DSML｜.*function_calls>", 4, "function_calls"),
    _dsml("deepseek_v4", "｜DSML｜", 3, "tool_calls"),
    _dsml("deepseek_v41", "｜DSML｜ calls>", 4, "calls", " "),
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
