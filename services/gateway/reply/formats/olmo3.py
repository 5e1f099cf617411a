"""OLMo 3: a Python call on each line."""

from baton.services.gateway.reply.formats.base import PYTHON, Layout, ToolFormat

FORMATS = [
    ToolFormat(
        name="olmo3",
        template_hint="<function_calls>",
        priority=-1,
        layouts=(
            Layout(
                opening="<function_calls>",
                call="{name}{arguments}",
                separator="\n",
                closing="</function_calls>",
                syntax=PYTHON,
            ),
        ),
    )
]
