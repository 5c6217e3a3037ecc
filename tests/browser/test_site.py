"""The site, with no kernel. `python run.py site` must have built it."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import NOTEBOOKS, ROOT

pytestmark = pytest.mark.browser
SITE = ROOT / "build" / "site"


@pytest.fixture
def site():
    assert (SITE / "index.html").exists(), "Run `python run.py site` first."
    handler = functools.partial(SimpleHTTPRequestHandler, directory=SITE)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_switches_and_predictions_work(page, site):
    page.goto(f"{site}/notebooks/08_case_batchnorm_replicas.html")
    panel = page.locator("form.panel").first
    state = panel.locator(".state:visible")
    assert "Passes" in state.inner_text()
    panel.get_by_label("2", exact=True).check()
    panel.get_by_label(".type()").check()
    assert "Fails" in state.inner_text() and state.locator("img").count() == 2

    feedback = page.get_by_text("It returns a new tensor.")
    assert not feedback.is_visible()
    page.get_by_label("Normalising its input").check()
    assert feedback.is_visible()


def test_every_panel_shows_one_state(page, site):
    for path in NOTEBOOKS:
        page.goto(f"{site}/notebooks/{path.stem}.html")
        panels = path.read_text(encoding="utf-8").count("= switches(")
        assert page.locator("form.panel .state:visible").count() == panels
        assert str(ROOT) not in page.content()


def test_search(page, site):
    page.goto(f"{site}/search.html?q=num_batches_tracked")
    page.locator("ul.search li").first.wait_for()
    assert "BatchNorm across replicas" in page.locator("ul.search").inner_text()
