"""Nemotron Nano 2 and Llama-Nemotron: a JSON list in `<TOOLCALL>`."""

from baton.services.gateway.reply.formats.base import Layout, ToolFormat

FORMATS = [
    ToolFormat(
        name="nemotron_json",
        aliases=("llama_nemotron_json",),
        template_hint="<TOOLCALL>",
        layouts=(
            Layout(opening="<TOOLCALL>[", call="{object}", separator=", ", closing="]</TOOLCALL>"),
        ),
    )
]
