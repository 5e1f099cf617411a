"""The routes that serve the files of `page/`: the chat and fleet page, and the API's docs."""

from importlib.resources import files

from fastapi import APIRouter, Response

# By path: the file in page/, and its type.
_PAGE = {
    "/": ("index.html", "text/html"),
    "/docs": ("docs.html", "text/html"),
    "/page/docs.js": ("docs.js", "text/javascript"),
    "/page/main.js": ("main.js", "text/javascript"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/fleet.js": ("fleet.js", "text/javascript"),
    "/page/plots.js": ("plots.js", "text/javascript"),
    "/page/common.js": ("common.js", "text/javascript"),
    "/page/style.css": ("style.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    """The routes of the web page.

    The page holds no data, so it needs no key: it asks for the keys of the routes it calls.
    """
    routes = APIRouter(include_in_schema=False)

    def add(path: str, name: str, kind: str) -> None:
        @routes.get(path)
        def read() -> Response:
            content = files(__package__).joinpath("page", name).read_bytes()
            return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    for path, (name, kind) in _PAGE.items():
        add(path, name, kind)
    return routes
