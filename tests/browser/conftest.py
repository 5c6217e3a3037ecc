import lab
import pytest


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = lab.launch_chromium(playwright).new_page(viewport={"width": 1280, "height": 720})
        page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort())
        yield page
