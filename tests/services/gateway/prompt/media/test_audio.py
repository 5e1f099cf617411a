import io
import socket
import sys

import numpy as np
import pytest

from baton.services.gateway.errors import ApiError
from baton.services.gateway.prompt.media.audio import Recording
from tests.support.sound import FORMATS, RATE, in_stereo, samples_of, wav_of

pytest.importorskip("av")

TONE = (8000 * np.sin(np.arange(RATE) * 2 * np.pi * 440 / RATE)).astype(np.int16)


@pytest.mark.parametrize("ending", FORMATS)
def test_stereo_in_any_format_reads_like_mono_wav(ending):
    samples = samples_of(in_stereo(TONE, ending))
    assert len(samples) == pytest.approx(RATE, abs=RATE // 20)
    middle = samples[RATE // 4 : -RATE // 4].astype(float)
    assert np.abs(np.fft.rfft(middle, RATE)).argmax() == 440
    assert middle.std() == pytest.approx(TONE.std(), rel=0.1)


def test_windows_may_overlap():
    recording = Recording(io.BytesIO(wav_of(TONE)), "file", 5)
    for start in (0, 100, 5000, 10_000, 15_000, RATE):
        assert recording.read(start, 5001).tolist() == TONE[start : start + 5001].tolist()
    assert recording.seconds == 1


def test_files_that_were_joined_or_cut_off_keep_their_sound():
    whole = in_stereo(TONE, "mp3")
    assert len(samples_of(whole + whole)) > 1.9 * RATE
    assert len(samples_of(whole[: len(whole) // 2])) > 0.4 * RATE


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not sound"),
        (b"Dear diary" * 99, "is not sound"),
        (wav_of(TONE[:0]), "holds no sound"),
        (wav_of(TONE[:4], rate=2), "sample rate of 2 Hz"),
        (wav_of(np.tile(TONE, 9)), "may last 2 s"),
        (wav_of(np.tile(TONE, 3)[: 2 * RATE + 1]), "may last 2 s"),
    ],
    ids=range(6),
)
def test_bad_files_are_refused_with_the_cause(data, problem):
    with pytest.raises(ApiError, match=problem) as caught:
        samples_of(data, max_seconds=2)
    assert (caught.value.status, caught.value.param) == (400, "file")


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav_of(TONE))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        for playlist in (
            "ffconcat version 1.0\nfile other.wav\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
        ):
            with pytest.raises(ApiError, match="is not sound"):
                samples_of(playlist.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_without_the_library_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ApiError, match=r"baton-serve\[audio\]"):
        samples_of(wav_of(TONE))


def test_a_text_model_refuses_sound(scripted):
    reply = scripted.http.post("/v1/audio/transcriptions", files={"file": b"RIFF"})
    assert (reply.status_code, "not a speech recognition model" in reply.text) == (400, True)
    part = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    reply = scripted.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": [part]}]}
    )
    assert (reply.status_code, "this is sound" in reply.text) == (400, True)
