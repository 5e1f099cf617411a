"""The openai client against whisper-tiny, with real weights, on a prefill and a decode worker."""

import difflib
import re
from itertools import pairwise

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from baton.models.loading.hub import fetch_checkpoint
from tests.models.encoder_decoders.support import reference, spectrogram
from tests.services.worker.support import growth, pair
from tests.support.sound import RATE, in_stereo, spoken, wav_of

pytest.importorskip("av")
pytestmark = pytest.mark.slow

MODEL = "openai/whisper-tiny"
ENGLISH = "I would like to talk about the garden today. We are going to walk to the station."
GERMAN = "Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen in die Stadt."
THINGS = "morning evening winter summer station garden window kitchen river mountain"


@pytest.fixture(scope="module")
def cluster():
    fetch_checkpoint(MODEL, weights=True)
    with pair(MODEL) as cluster:
        yield cluster


@pytest.fixture
def transcribe(cluster):
    def create(file, **fields):
        file = file if isinstance(file, bytes) else wav_of(file)
        return cluster.openai.audio.transcriptions.create(model=MODEL, file=file, **fields)

    return create


def from_transformers(samples, **options):
    """Its text, and the segments if there are timestamps."""
    folder = fetch_checkpoint(MODEL, weights=True).folder
    features, tokenizer = spectrogram(samples, 30 * RATE), AutoTokenizer.from_pretrained(folder)
    if hint := options.pop("prompt", None):
        options["prompt_ids"] = tokenizer.get_prompt_ids(hint, return_tensors="pt")
    made = reference(folder).generate(**features, return_segments=True, **options)
    text = tokenizer.decode(made["sequences"][0], skip_special_tokens=True)
    return text.strip(), made["segments"][0]


def likeness(*texts):
    words = (re.findall(r"\w+", text.lower()) for text in texts)
    return difflib.SequenceMatcher(None, *words, autojunk=False).ratio()


def test_the_text_is_that_of_transformers_and_the_sound_is_encoded_once(cluster, transcribe):
    samples = spoken(ENGLISH)
    with growth(cluster, cluster.prefill) as source, growth(cluster, cluster.decode) as target:
        text = transcribe(samples).text
        assert transcribe(samples, response_format="text") == f"{text}\n"
        *deltas, done = transcribe(samples, stream=True)
    assert text == from_transformers(samples)[0] == done.text
    assert likeness(text, ENGLISH) > 0.7
    assert len(deltas) > 1
    assert "".join(each.delta for each in deltas) == text
    assert (source["tower_runs"], target["tower_runs"]) == (1, 0)
    hinted = transcribe(samples, prompt="all in lower case", language="en").text
    assert hinted == from_transformers(samples, prompt="all in lower case", language="en")[0]


def test_language_detection_and_translation(cluster, transcribe):
    samples = spoken(GERMAN, "de")
    assert transcribe(samples, response_format="verbose_json").language == "german"
    assert transcribe(samples).text == from_transformers(samples)[0]
    english = cluster.openai.audio.translations.create(model=MODEL, file=wav_of(samples))
    assert english.text == from_transformers(samples, task="translate")[0]


def test_timestamps_and_subtitles(transcribe):
    samples = np.concatenate([spoken(ENGLISH), np.zeros(2 * RATE), spoken("Thank you very much.")])
    heard = transcribe(samples, response_format="verbose_json", timestamp_granularities=["segment"])
    text, segments = from_transformers(samples, return_timestamps=True)
    assert (heard.text, heard.duration) == (text, len(samples) / RATE)
    expected = [min(float(s[at]), heard.duration) for s in segments for at in ("start", "end")]
    assert [at for s in heard.segments for at in (s.start, s.end)] == pytest.approx(expected)

    first = heard.segments[0]
    times = f"00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}"
    srt, vtt = (transcribe(samples, response_format=form) for form in ("srt", "vtt"))
    assert srt.startswith(f"1\n{times.replace('.', ',')}\n{first.text.strip()}\n\n2\n")
    assert vtt.startswith(f"WEBVTT\n\n{times}\n{first.text.strip()}\n\n00:")


@pytest.mark.parametrize("ending", ["mp3", "m4a", "ogg", "flac"])
def test_stereo_files_are_heard_like_mono_wav(transcribe, ending):
    samples = spoken(ENGLISH)
    assert likeness(transcribe(in_stereo(samples, ending)).text, transcribe(samples).text) > 0.9


def test_silence_has_no_words(transcribe):
    assert transcribe(np.zeros(40 * RATE)).text == ""
    assert transcribe(np.zeros(1), response_format="vtt") == "WEBVTT\n\n"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b"Dear diary"}, "file"),
        ({"language": "xx"}, "language"),
        ({"response_format": "pdf"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        ({"temperature": 9}, "temperature"),
    ],
)
def test_a_bad_field_is_named(transcribe, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(**{"file": np.ones(99)} | fields)
    assert caught.value.param == param


def test_text_is_refused(cluster):
    with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
        cluster.openai.completions.create(model=MODEL, prompt="Hello")


def test_all_of_five_minutes_is_heard_although_a_worker_dies(cluster, transcribe):
    """It comes last, because the cluster loses its decode worker."""
    sentences = [f"I would like to talk about the {thing} today." for thing in THINGS.split()] * 4
    samples = np.zeros(300 * RATE)
    for at, sentence in enumerate(sentences):
        sound = spoken(sentence)
        samples[int(7.5 * at * RATE) :][: len(sound)] = sound
    text = ""
    for event in transcribe(in_stereo(samples.astype(np.int16), "flac"), stream=True):
        if not text:
            cluster.decode.kill()
        text += getattr(event, "delta", "")
    assert likeness(text, " ".join(sentences)) > 0.9

    segments = transcribe(samples[: 75 * RATE], response_format="verbose_json").segments
    assert all(one.start < one.end <= other.start for one, other in pairwise(segments))
    assert 67 < segments[-1].end <= 75
