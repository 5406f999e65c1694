"""The console and the API's page, in Chromium, against real servers."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import BROWSER, require
from tests.support.prompts import prose
from tests.support.servers import Server, wait_until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=60_000)


@contextmanager
def opened(url, **options):
    """Open a page. Fail if a script throws, or if anything is loaded from another server."""
    require(BROWSER)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(BROWSER))
        page = browser.new_page(**options)
        errors = []
        requests = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
        browser.close()
    assert errors == []
    origin = "/".join(url.split("/")[:3])
    assert [other for other in requests if not other.startswith((f"{origin}/", "data:"))] == []


def send(page, text):
    page.get_by_label("Token limit").fill("12")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_streams_and_its_trace_and_the_fleet_are_drawn(split):
    question = prose(1919, 60)
    with opened(split.url) as page:
        for worker in split.workers():
            expect(page.locator(f".{worker['role']}")).to_contain_text(worker["address"])
        send(page, question)
        first = page.locator(".trace").nth(0)
        expect(first).to_contain_text("Moved between workers")
        messages = [{"role": "user", "content": question}]
        reply = split.openai.chat.completions.create(
            model="default", messages=messages, max_tokens=12, temperature=0
        )
        assert page.locator(".answer").text_content() == reply.choices[0].message.content
        expect(first).not_to_contain_text("workers: 0 tokens")

        send(page, "Go on.")
        legend = page.locator(".trace").nth(1).get_by_role("listitem").first
        assert int(legend.text_content().removeprefix("cached ")) > reply.usage.prompt_tokens - 16
        expect(page.locator(".chart").first.locator("path").first).not_to_have_attribute("d", "")
        expect(page.locator(".flow")).not_to_contain_text("0 B moved")

        page.set_viewport_size({"width": 320, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        colors = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colors.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colors) == 2


def test_what_a_model_writes_stays_text_and_a_failed_message_is_kept(split):
    def force_markup(route):
        route.continue_(post_data=route.request.post_data_json | forced)

    forced = {"guided_choice": [MARKUP], "max_tokens": 99}
    with opened(split.url) as page:
        page.route("**/v1/chat/completions", force_markup)
        send(page, MARKUP)
        expect(page.locator(".answer")).to_have_text(MARKUP)
        expect(page.locator(".trace")).to_be_visible()
        assert page.locator("#turns img, #turns b").count() == 0

        forced = {"model": MARKUP}
        send(page, "Keep me.")
        expect(page.locator("#chat-status")).to_contain_text("The request failed")
        expect(page.get_by_label("Message")).to_have_value("Keep me.")


def test_the_keys_are_respected_and_all_works_by_keyboard(tiny):
    def tab_to(selector):
        def is_focused():
            page.keyboard.press("Tab")
            return page.evaluate("selector => document.activeElement.matches(selector)", selector)

        assert any(is_focused() for _ in range(40))

    flags = "--prefill", 0, "--api-key", "user", "--admin-api-key", "admin"
    with Server(tiny, *flags, "--served-model-name", MARKUP) as server, opened(server.url) as page:
        expect(page.locator("#advice")).to_contain_text("Give the admin key")
        tab_to("[name=api]")
        page.keyboard.type("user\n")
        expect(page.get_by_label("Model")).to_have_value(MARKUP)
        tab_to("textarea")
        page.keyboard.type("Hello\n")
        expect(page.locator(".trace")).to_be_visible()
        expect(page.locator("#fleet")).to_be_hidden()

        tab_to("[name=admin]")
        page.keyboard.type("admin\n")
        expect(page.locator(".decode .worker")).to_be_visible()
        expect(page.locator("#model")).to_contain_text(MARKUP)

        tab_to("[href=docs]")
        page.keyboard.press("Enter")
        route = page.locator(".route", has_text="/v1/chat/completions")
        route.locator("summary").press("Enter")
        expect(route).to_contain_text("usage")
        page.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")
        wait_until(lambda: page.locator(".route:not(:has(h2))").count() == 0)


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_the_root_is_still_a_health_check(split, method):
    reply = split.http.request(method, "/")
    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/json")
