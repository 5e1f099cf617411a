"""Decodes sound to 16 kHz mono with FFmpeg, through PyAV. Call all of it off the event loop."""

import contextlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from baton.models.families.encoder_decoder import SAMPLE_RATE
from baton.services.gateway.errors import ApiError, bad_field

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

MAX_SECONDS = 4 * 3600
# Only formats that hold their own sound. A playlist would name files or URLs to open.
_FORMATS = "aac,aiff,amr,asf,caf,flac,matroska,mov,mp3,mpeg,ogg,w64,wav"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# Below these, resampling would make gigabytes of one small frame.
_RATES = range(4_000, 768_001)

Samples = NDArray[np.int16]


class Recording:
    """Decodes a file only as far as it is read, so a long one takes no more memory than a short.

    Errors call it `name`.
    """

    def __init__(self, file: IO[bytes], name: str, max_seconds: int = MAX_SECONDS) -> None:
        self._name, self._max_seconds = name, max_seconds
        self._pieces = self._decode(file)
        self._kept: Samples = np.empty(0, np.int16)  # the last that were decoded
        self._num_decoded = 0

    @property
    def seconds(self) -> float:
        """The length of what has been decoded."""
        return self._num_decoded / SAMPLE_RATE

    def read(self, start: int, count: int) -> Samples:
        """Up to `count` samples from `start` on. No later call may start earlier."""
        pieces = [self._kept]
        while self._num_decoded < start + count and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            self._num_decoded += len(piece)
            self._check_length(self.seconds)
        if not self._num_decoded:
            raise bad_field(self._name, "holds no sound")
        joined = np.concatenate(pieces)
        self._kept = joined[start - (self._num_decoded - len(joined)) :]
        return self._kept[:count]

    def _check_length(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise bad_field(self._name, f"may last {self._max_seconds} s at most")

    def _decode(self, file: IO[bytes]) -> Iterator[Samples]:
        try:
            import av
        except ImportError as error:
            raise ApiError(501, "Sound needs `pip install baton-serve[audio]`.") from error
        try:
            with av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as source:
                # A header may be a guess, or count the codec's padding.
                self._check_length(0.9 * (source.duration or 0) / av.time_base)
                for frame in self._resampled(source):
                    yield frame.to_ndarray()[0].astype(np.int16, copy=False)
        except (av.FFmpegError, OSError, ValueError) as error:
            formats = "WAV, MP3, M4A, MP4, OGG, WebM or FLAC"
            raise bad_field(self._name, f"is damaged, or is not sound in {formats}") from error

    def _resampled(self, source: "InputContainer") -> Iterator["AudioFrame"]:
        import av

        if not source.streams.audio:
            return
        form, resampler = None, av.AudioResampler()
        for packet in source.demux(source.streams.audio[0]):
            frames = []
            with contextlib.suppress(av.InvalidDataError):  # as players do, and for a cut-off end
                frames = packet.decode()
            for frame in frames:
                if frame.sample_rate not in _RATES:
                    raise bad_field(self._name, f"has a sample rate of {frame.sample_rate} Hz")
                # Files that were joined may change their form on the way.
                if form != (form := (frame.sample_rate, frame.layout.name, frame.format.name)):
                    yield from resampler.resample(None)
                    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
                yield from resampler.resample(frame)
        yield from resampler.resample(None)
