"""Finds how much of an unfinished JSON object is valid, and so may be streamed."""

import re

_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
# A number, `true`, `false` or `null` is known to be whole only from the character after it.
_TOKEN = re.compile(rf'[ \t\r\n]*(?:([][{{}}:,"])|(?:{_NUMBER}|true|false|null)(?=[] \t\r\n,}}]))')
_CHARACTERS = re.compile(
    r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]'
    r"|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))*"
)
_SCALAR = "0"  # stands for a number, `true`, `false` or `null`
_VALUE = '{["' + _SCALAR


class JsonPrefix:
    """Tracks the longest text, from `start` to `end`, that could begin a JSON object.

    Clients' partial parsers accept such text. It stops at a syntax error and before the closing
    brace, so it is never a whole object.
    """

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._allowed = "{"  # the tokens that may come next
        self._closers: list[str] = []
        self._in_string = False

    def read(self, text: str) -> None:
        """Advances `end`. `text` must extend the text of the previous call."""
        while True:
            if self._in_string:
                characters = _CHARACTERS.match(text, self.end)
                assert characters is not None
                self.end = characters.end()
                if not text.startswith('"', self.end):
                    return
                self.end, self._in_string = self.end + 1, False
            token = _TOKEN.match(text, self.end)
            if not (token and self._accept(token[1] or _SCALAR)):
                return
            self.end = token.end()

    def _accept(self, token: str) -> bool:
        closers, is_value = self._closers, _SCALAR in self._allowed
        if token not in self._allowed or (token == "}" and len(closers) == 1):
            return False
        self._in_string = token == '"'
        if token in "{[":
            closers.append("}" if token == "{" else "]")
            self._allowed = '"}' if token == "{" else _VALUE + "]"
        elif token in ":,":
            self._allowed = '"' if token + closers[-1] == ",}" else _VALUE
        elif token == '"' and not is_value:
            self._allowed = ":"
        else:
            if token in "]}":
                closers.pop()
            self._allowed = "," + closers[-1]
        return True
