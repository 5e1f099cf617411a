"""Makes speech with espeak-ng, and files of sound in the formats that people have."""

import io
import shutil
import subprocess
import wave

import numpy as np
import pytest

from baton.services.gateway.prompt.media.audio import Recording

RATE = 16_000
# By a file's ending: its container, its codec, and a sample rate that the codec takes.
FORMATS = {
    "mp3": ("mp3", "libmp3lame", 44_100),
    "m4a": ("ipod", "aac", 44_100),
    "ogg": ("ogg", "libopus", 48_000),
    "webm": ("webm", "libopus", 48_000),
    "flac": ("flac", "flac", 44_100),
    "wav": ("wav", "pcm_s24le", 44_100),
}


def wav_of(samples, rate=RATE):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.astype(np.int16).tobytes())
    return file.getvalue()


def samples_of(data, max_seconds=3600):
    return Recording(io.BytesIO(data), "file", max_seconds).read(0, 2**40)


def spoken(text, voice="en-us"):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng on PATH")
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return samples_of(subprocess.run(command, capture_output=True, check=True).stdout)


def in_stereo(samples, ending):
    import av

    container, codec, rate = FORMATS[ending]
    frame = av.AudioFrame.from_ndarray(np.repeat(samples, 2)[None], "s16", "stereo")
    frame.sample_rate, frame.pts = RATE, 0
    with av.open(file := io.BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, rate, layout="stereo")
        target.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
