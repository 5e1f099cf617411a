"""The page at /, in Chromium."""

import contextlib
import shutil

import pytest

from baton.proto.control import Load
from tests.models.towers.support import file_of, picture
from tests.services.gateway.support import ADMIN_KEY, API_KEY, post, scripted_cluster
from tests.support.cluster import wait_for

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> & é'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@contextlib.contextmanager
def opened(url, path="", **options):
    """The page must run without an error, and ask nothing of any other site."""
    from playwright.sync_api import sync_playwright

    if not (browser_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=QUIET)
        page, errors, urls = browser.new_page(**options), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(url + path)
        yield page
        browser.close()
    assert not errors
    assert all(each.startswith(url) for each in urls)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def test_keys_are_asked_for_and_text_stays_text(scripted):
    scripted.say(MARKUP)
    scripted.worker.load = Load(running=3, blocks_total=100_000)
    with opened(scripted.url) as page:
        page.get_by_label("Admin key").fill(ADMIN_KEY)
        page.get_by_text("3 running, 0 waiting").wait_for()
        scripted.worker.load = Load(blocks_total=100_000)
        say(page, "Hi")
        page.get_by_label("API key").fill(API_KEY)
        say(page, MARKUP)
        page.get_by_text("First token after").wait_for()
        assert page.locator(".answer").last.text_content() == MARKUP
        assert page.locator("#turns img, #turns b").count() == 0
        assert page.title() == "Baton"

        scripted.say("Never end", end=False)
        say(page, "Again")
        page.get_by_text("Never end").wait_for()
        assert f"[assistant] {MARKUP}\n[user] Again" in scripted.last_prompt
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="Send").wait_for()


def test_an_answer_outlives_its_gateway_and_an_overload(tiny_model):
    text = " ".join(map(str, range(100)))
    with scripted_cluster(tiny_model) as cluster, opened(cluster.url) as page:
        cluster.say(text)
        cluster.worker.step_seconds = 0.02
        say(page, "Count")
        page.get_by_text("40 41").wait_for()
        cluster.worker.refusal = "busy"
        cluster.restart_gateway()
        wait_for(lambda: "overloaded" in cluster.gateway.log())
        page.evaluate("() => { const now = Date.now; Date.now = () => now() + 120_000; }")
        wait_for(lambda: cluster.gateway.log().count("overloaded") >= 4)
        cluster.worker.refusal = None
        page.get_by_text("First token after").wait_for(timeout=60_000)
        assert page.locator(".answer").last.text_content() == text
        assert cluster.worker.requests[-1].output


def test_a_picture_is_shown_and_sent(vision_model):
    with scripted_cluster(vision_model("qwen2_5_vl"), modalities=("image",)) as cluster:
        with opened(cluster.url) as page:
            file = {"name": "cat.png", "mimeType": "image/png", "buffer": file_of(picture(0))}
            page.locator("#pictures").set_input_files(file)
            page.get_by_role("button", name="Picture (1)").wait_for()
            say(page, "Who?")
            page.get_by_text("First token after").wait_for()
            assert page.get_by_alt_text("cat.png").evaluate("image => image.naturalWidth") == 56
        assert [item.grid for item in cluster.worker.requests[-1].media] == [(5, 7)]


def test_the_api_page_shows_schemas_and_calls_a_route(scripted):
    scripted.say(MARKUP)
    with opened(scripted.url, "/docs") as page:
        page.get_by_text("POST /v1/completions", exact=True).click()
        page.get_by_text("temperature", exact=True).wait_for()
        page.get_by_label("Key").fill(API_KEY)
        page.get_by_label("Body").fill('{"prompt": "Hi", "max_tokens": 99}')
        page.get_by_role("button", name="Send").click()
        page.locator("pre", has_text="<b>bold</b>").wait_for()
        for summary in page.locator("section > details:not([open]) > summary").element_handles():
            summary.dispatch_event("click")
        page.get_by_text("lora_path", exact=True).wait_for()


def test_a_hand_over_shows_as_a_line_and_in_the_plots(tiny):
    with opened(tiny.url) as page:
        page.get_by_text("decode, ready").wait_for()
        page.get_by_text("median –").first.wait_for()  # noqa: RUF001
        assert page.locator("#flows path").count() == 0
        post(tiny, prompt="Hello there", ignore_eos=True)
        page.locator("#flows path.handed").wait_for(state="attached")
        page.locator("figure .series0", has_text="ms").first.wait_for()
