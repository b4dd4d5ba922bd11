"""The status page, in Chromium."""

import os
import shutil

import openai
import pytest
import scripted
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from servers import ROOT, eventually, free_ports, get, serving

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or pytest.fail("chromium is needed")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run"]
    flags += ["disable-background-networking", "disable-component-update"]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(
        shutil.which("chromedriver") or pytest.fail("chromedriver is needed")
    )
    with webdriver.Chrome(options, service) as browser:
        yield browser


class Page:
    def __init__(self, browser, server):
        self.browser = browser
        browser.get("about:blank")
        browser.get_log("browser")
        browser.get(f"http://{server.http_addr}/")

    def __getitem__(self, name):
        return self.browser.find_element(By.ID, name)

    def shows(self, name, text):
        eventually(lambda: text in self[name].text)

    def type(self, name, text):
        self[name].clear()
        self[name].send_keys(text)


def test_it_shows_memory_and_answers_a_prompt_with_nothing_from_elsewhere(browser, serve_tiny):
    with serve_tiny("--device=sim:1GiB") as server:
        page = Page(browser, server)
        page.shows("workers", "of 1.00 GiB")
        page.type("prompt", "Hello")
        page.type("tokens", "7")
        for box in ["send", "raw"]:
            page[box].click()
            page.shows("ending", "tokens in and")
        page["send"].click()
        page.shows("ending", "5 tokens in")
        assert page["answer"].get_attribute("textContent")

        memory = server.status()["workers"][1]["memory"]
        share = """const bar = document.querySelectorAll(".bar")[1];
            const width = (node) => node.getBoundingClientRect().width;
            return [...bar.children].slice(0, 3).map(width).reduce((a, b) => a + b) / width(bar)"""
        eventually(
            lambda: (
                abs(browser.execute_script(share) - memory["used_bytes"] / memory["limit_bytes"])
                < 0.01
            )
        )
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map((entry) => entry.name)"
        )
        assert all(name.startswith(f"http://{server.http_addr}/") for name in loaded)
        assert browser.get_log("browser") == []
    page.shows("state", "does not answer")


def test_it_shows_a_thought_apart_from_the_answer_and_as_text(browser, tmp_path, monkeypatch):
    monkeypatch.setitem(scripted.SCRIPTS, 1400, f"<think>{MARKUP}</think>{scripted.ANSWER}")
    with serving(tmp_path, scripted.write(tmp_path), *scripted.FLAGS) as server:
        page = Page(browser, server)
        page.shows("models", "agent")
        page.type("prompt", "Hello")
        page["send"].click()
        page.shows("ending", "tokens in and")
        assert page["thought"].text == MARKUP
        assert page["answer"].text == scripted.ANSWER
        assert browser.find_elements(By.CSS_SELECTOR, "#thought *") == []

        page["raw"].click()
        page["send"].click()
        page.shows("ending", "5 tokens in")
        assert not page["thinking"].is_displayed()


def test_it_obeys_keys_and_shows_all_text_as_text(browser, serve_tiny, tmp_path):
    (tmp_path / "keys.toml").write_text(
        '[trials]\nkeys = ["sk-trials"]\nmax_running = 1\nmax_queue = 1\n'
    )
    template = {"chat_template.jinja": "{{ raise_exception(messages[0].content) }}"}
    flags = [f"--api-keys={tmp_path}/keys.toml"]
    with serve_tiny(*flags, name=MARKUP, files=template, key="sk-trials", endless=True) as server:
        assert "onerror" not in get(f"http://{server.http_addr}/")[1]
        page = Page(browser, server)
        page.shows("state", "needs an API key")
        page.type("key", "sk-wrong\n")
        page.shows("state", "not known")
        assert not page["workers"].is_displayed()
        page.type("key", " sk-trials \n")
        page.shows("models", MARKUP)
        page.shows("workers", MARKUP)

        page.type("prompt", MARKUP + " secret")
        page["send"].click()
        page.shows("ending", MARKUP + " secret")
        page.shows("refusals", "INVALID_FIELD")
        assert "secret" not in str(server.status()) and "INVALID_API_KEY" in page["refusals"].text

        def ask():
            endless = {"max_tokens": 900_000, "stream": True, "extra_body": {"ignore_eos": True}}
            return server.openai.completions.create(model=MARKUP, prompt="a", **endless)

        with ask():
            page["raw"].click()
            page["send"].click()
            page.shows("tenants", "1 at its max_running")
            with pytest.raises(openai.RateLimitError):
                ask()
            page.shows("refusals", "the queue is full")
            page["stop"].click()
            page.shows("ending", "Stopped")
            server.until(lambda status: status["requests_waiting"] == 0)
        assert browser.find_elements(By.CSS_SELECTOR, "img, b b") == []


def test_each_part_of_the_memory_has_a_figure_and_can_be_seen(browser, serve_tiny):
    with serve_tiny("--device=sim:64GiB") as server:
        page = Page(browser, server)
        for part in ["Weights 3", "KV cache 0 MiB", "Workspace and overhead 3", "Planned peak"]:
            page.shows("workers", part)
        width = """return document.querySelectorAll(".bar > .weights")[1].offsetWidth"""
        assert browser.execute_script(width) >= 3


def test_it_dims_while_the_server_is_down_and_recovers_with_keys_on_or_off(
    browser, serve_tiny, tmp_path
):
    (tmp_path / "keys.toml").write_text('[trials]\nkeys = ["sk-trials"]\n')
    port = f"--port={free_ports(1)[0]}"
    opacity = """return Number(getComputedStyle(document.querySelector("main")).opacity)"""
    with serve_tiny(port) as server:
        page = Page(browser, server)
        page.shows("state", "Ready")
    page.shows("state", "The server does not answer, so these figures are old")
    assert browser.execute_script(opacity) < 0.5
    page.type("prompt", "Hello")
    page["send"].click()
    page.shows("ending", "The server does not answer")

    with serve_tiny(port, f"--api-keys={tmp_path}/keys.toml", key="sk-trials") as server:
        page.shows("state", "needs an API key")
        page = Page(browser, server)
        page.shows("state", "needs an API key")
        assert server.status()["refusals"] == []
    with serve_tiny(port):
        page.shows("state", "Ready")
        assert not page["login"].is_displayed()
        assert browser.execute_script(opacity) == 1


def test_a_key_press_keeps_the_focus_and_a_double_click_does_not_stop(browser, serve_tiny):
    with serve_tiny("--context=1200") as server:
        page = Page(browser, server)
        page.shows("models", "tiny")
        page.type("prompt", "Hello")
        page.type("tokens", "5")
        page["send"].send_keys(Keys.ENTER)
        page.shows("ending", "cut off at Most tokens")
        assert browser.switch_to.active_element == page["send"]

        page.type("prompt", "a" * 1150)
        page.type("tokens", "500")
        webdriver.ActionChains(browser).double_click(page["send"]).perform()
        page.shows("ending", "cut off because the context is full")


def test_several_models_fit_320_pixels_without_a_broken_word(browser, serve_tiny, tmp_path):
    table = '[[models]]\nname = "{}"\nmodel = "{}"\n'
    embedder = table.format("embedder", ROOT / "tests/models/bert")
    (tmp_path / "models.toml").write_text(embedder + table.format("absent", "/absent"))
    metrics = {"width": 320, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    broken_words = """
        const broken = [];
        const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
        while (texts.nextNode()) {
            for (const word of texts.currentNode.data.matchAll(/\\w+/g)) {
                const range = new Range();
                range.setStart(texts.currentNode, word.index);
                range.setEnd(texts.currentNode, word.index + word[0].length);
                if (range.getClientRects().length > 1) broken.push(word[0]);
            }
        }
        return broken"""
    with serve_tiny(f"--models={tmp_path}/models.toml") as server:
        server.post("/v1/completions", {"model": "tiny", "prompt": "a" * 5000})
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        try:
            page = Page(browser, server)
            page.shows("refusals", "CONTEXT_LENGTH_EXCEEDED")
            page.shows("workers", "embedder is loaded")
            page.shows("workers", "absent cannot be served")
            assert page["model"].text.split() == ["tiny"]
            assert browser.execute_script(broken_words) == []
            assert browser.execute_script("return document.documentElement.scrollWidth") <= 320
        finally:
            browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
