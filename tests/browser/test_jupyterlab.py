import re

import lab
import pytest

pytestmark = pytest.mark.browser


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@pytest.fixture
def course(page, tmp_path):
    with lab.serve(tmp_path) as address:
        page.goto(address)
        lab.wait_until_idle(page)
        yield page


def errors(page):
    tracebacks = lab.notebook(page).locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    return [text for text in tracebacks.all_inner_texts() if "Traceback" in text]


def switch_works(page):
    panel = lab.notebook(page).locator(".gc-panel")
    panel.get_by_text("✕ Fails at").wait_for()
    before = panel.locator(".picture img").get_attribute("src")
    panel.get_by_role("button", name="False").click()
    panel.get_by_text("✓ Passes:").wait_for()
    picture = panel.locator(".picture img")
    assert picture.get_attribute("src") != before and picture.evaluate("i => i.naturalWidth") > 100
    assert "y = y + 1" in panel.inner_text() and not errors(page)
    assert not lab.notebook(page).locator("form.panel").is_visible()


def test_it_opens_on_the_first_notebook_and_a_switch_changes_the_picture(course):
    path = course.evaluate("window.jupyterapp.shell.currentWidget.context.path")
    assert path == "00_start_here.ipynb"
    assert lab.notebook(course).locator(".cm-lineNumbers:visible").count()
    assert "def add_one" not in lab.notebook(course).inner_text()
    lab.run_all(course)
    switch_works(course)

    course.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.wait_until_idle(course)
    lab.run_all(course)
    switch_works(course)


def test_a_saved_notebook_has_a_working_panel_and_stepper_under_a_new_server(page, tmp_path):
    with lab.serve(tmp_path) as address:
        page.goto(address)
        lab.wait_until_idle(page)
        lab.run_all(page)
        lab.notebook(page).locator(".gc-panel").get_by_text("✕ Fails at").wait_for()
        page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    with lab.serve(tmp_path) as address:
        page.goto(address)
        lab.wait_until_idle(page)
        notebook = lab.notebook(page)
        panel = notebook.locator("form.panel")
        panel.get_by_label("False").check()
        assert "✓ Passes" in panel.locator(".state:visible").inner_text()
        notebook.get_by_role("button", name="Next").click()
        assert "Step 2 of" in notebook.locator(".stepper").inner_text()
        page.wait_for_timeout(5000)  # the widget manager gives up on its model
        assert not re.search("model not found|Loading widget", notebook.inner_text())


def test_the_keyboard_alone(course):
    lab.open_notebook(course, "02_version_counters.ipynb")
    lab.run_all(course)
    notebook, press = lab.notebook(course), course.keyboard.press

    notebook.get_by_role("radio").first.focus()
    for key in ("Space", "ArrowDown", "ArrowDown"):
        press(key)
    assert notebook.get_by_text("Nothing had saved y").is_visible()

    stepper = notebook.locator(".stepper").first
    stepper.get_by_role("button", name="Back").focus()
    for key in ("Tab", "Enter", "Space", "ArrowRight", "ArrowLeft"):
        press(key)
    assert "Step 3 of" in stepper.inner_text()
    assert "y += 1" in stepper.locator(".current:visible").inner_text()

    panel = notebook.locator(".gc-panel")
    panel.get_by_role("button", name="before the save").focus()
    for key in ("Tab", "Enter"):
        press(key)
    expect(panel.locator(".mod-active").first).to_have_text("in between")
    assert "Fails" not in panel.inner_text()
    panel.get_by_role("button", name="It passes").focus()
    press("Enter")
    panel.get_by_text("Not this time").wait_for()
    assert "✕ Fails" in panel.inner_text()


def test_the_editor_takes_a_slip_and_then_a_fix_of_ones_own(course):
    lab.run_all(course)
    panel = lab.notebook(course).locator(".gc-panel")
    panel.get_by_role("button", name="Edit and run").click()
    editor = panel.locator("textarea")
    program = editor.input_value()
    for line, verdict in (("y += one", "Fails at line 4"), ("y = y.clone().add_(1)", "✓ Passes:")):
        editor.fill(program.replace("y += 1", line))
        editor.press("Shift+Enter")
        panel.get_by_text(verdict).wait_for()
    assert "Your edited program" in panel.inner_text() and not errors(course)


@pytest.mark.parametrize("name", ["00_start_here.ipynb", "02_version_counters.ipynb"])
def test_a_panel_is_in_view_after_shift_enter(page, tmp_path, name):
    with lab.serve(tmp_path, settings={}) as address:
        page.goto(address)
        lab.wait_until_idle(page)
        lab.open_notebook(page, name)
        panel = lab.notebook(page).locator(".gc-panel")
        for _ in range(40):
            page.keyboard.press("Shift+Enter")
            page.wait_for_timeout(300)
            lab.wait_until_idle(page)
            if panel.count():
                break
        if name.startswith("02"):
            panel.get_by_role("button", name="It passes").click()
        page.wait_for_timeout(1500)
        for part in (".gc-switch", ".verdict", ".picture img"):
            expect(panel.locator(part).first).to_be_in_viewport(ratio=0.95)


def test_pictures_follow_the_dark_theme(course):
    lab.run_all(course)
    picture = lab.notebook(course).locator(".gc-panel .picture img")
    expect(picture).to_have_css("filter", "none")
    lab.command(course, "apputils:change-theme", theme="JupyterLab Dark")
    expect(picture).to_have_css("filter", re.compile("invert"))


def test_a_learner_who_errs_interrupts_and_repeats(course):
    lab.open_notebook(course, "07_case_stranded_template.ipynb")
    for text in ("course.setup", "class AtlasNet", "with course.old_cat(), fails"):
        lab.run_cell(course, text)
    training = lab.run_cell(course, "class FixedAtlasNet", wait=False)
    training.get_by_text("Training:").wait_for()
    course.wait_for_timeout(1000)
    lab.command(course, "notebook:interrupt-kernel")
    lab.wait_until_idle(course)
    assert "KeyboardInterrupt" in training.inner_text()
    for text in ("course.setup", "replica = nn.parallel.replicate", "class FixedAtlasNet"):
        lab.run_cell(course, text)
    assert not errors(course)

    for old, new, verdict in (
        ("template.cuda()", "nn.Parameter(template)", "would be trained"),
        ("nn.Parameter(template)", "nn.Parameter(template, requires_grad=False)", "Passed"),
    ):
        lab.edit_cell(course, "class MyAtlasNet", old, new)
        assert verdict in lab.run_cell(course, "class MyAtlasNet").inner_text()
