"""GLM 4.5 and later. From 4.7 on, no line breaks stand between the tags."""

from baton.services.gateway.reply.formats.base import Layout, Tags, ToolFormat

FORMATS = [
    ToolFormat(
        name="glm45",
        aliases=("glm47", "poolside_v1"),
        template_hint="<arg_key>",
        token_hint="<arg_key>",
        priority=1,
        layouts=(
            Layout(
                call="<tool_call>{name}\n{arguments}</tool_call>",
                separator="\n",
                syntax=Tags("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
            ),
        ),
    )
]
