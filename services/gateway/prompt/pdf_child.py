"""The program that reads one PDF: base64 on stdin, and its text, or why there is none, on stdout.

A small PDF can take any time and memory, and only a process can be killed then. It is run by its
path, and imports nothing of Baton's, so that it starts quickly.
"""

import base64
import contextlib
import io
import resource
import signal
import sys

SECONDS = 20
MEMORY_BYTES = 2**30
MAX_CHARACTERS = 2_000_000
REFUSED = 3  # the exit status with which the output is a reason


def _text(data: bytes) -> str:
    import pypdf

    try:
        pages = pypdf.PdfReader(io.BytesIO(base64.b64decode(data))).pages
        texts, length = [], 0
        for page in pages:
            texts.append(page.extract_text().strip())
            if (length := length + len(texts[-1])) > MAX_CHARACTERS:
                break
    except pypdf.errors.FileNotDecryptedError:
        raise ValueError("it needs a password") from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged file raises what Python raises
        raise ValueError(f"it is damaged or no PDF ({str(error)[:200]})") from error
    if length > MAX_CHARACTERS:
        raise ValueError(f"it has more than {MAX_CHARACTERS} characters")
    if not length:
        raise ValueError("it has no text, and its pictures are not read")
    return "\n\n".join(f"[Page {number}]\n{text}" for number, text in enumerate(texts, 1) if text)


if __name__ == "__main__":
    signal.alarm(SECONDS)  # SIGALRM has no handler, so it ends the process
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # the limit is lower already
            resource.setrlimit(limit, (value, value))
    try:
        output, status = _text(sys.stdin.buffer.read()), 0
    except ValueError as error:
        output, status = str(error), REFUSED
    sys.stdout.buffer.write(output.encode(errors="replace"))
    sys.exit(status)
