"""The status page, in Chromium."""

import os
import shutil

import openai
import pytest
import scripted
from selenium import webdriver
from selenium.webdriver.common.by import By
from servers import eventually, get, serving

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
    page.shows("state", "No answer")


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
