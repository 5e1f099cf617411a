"""Qwen3-Coder, Qwen3.5 and Nemotron 3: `<function=f>` with a tag for each argument."""

from baton.services.gateway.reply.formats.base import Layout, Tags, ToolFormat

_ARGUMENTS = Tags("<parameter={key}>\n{value}\n</parameter>\n")
_CALL = "<function={name}>\n{arguments}</function>\n</tool_call>"

FORMATS = [
    ToolFormat(
        name="qwen3_coder",
        aliases=("qwen3_xml", "mimo", "step3p5"),
        template_hint="<parameter=",
        priority=1,
        layouts=(
            Layout(call=f"<tool_call>\n{_CALL}", separator="\n", syntax=_ARGUMENTS),
            # Qwen3-Coder often leaves out the first tag.
            Layout(call=_CALL, separator="\n", syntax=_ARGUMENTS),
        ),
    )
]
