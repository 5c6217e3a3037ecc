import lab
import pytest

pytestmark = pytest.mark.browser


@pytest.fixture
def course(page, tmp_path):
    with lab.serve(tmp_path) as address:
        page.goto(address)
        lab.wait_until_idle(page)
        yield page


def errors(page):
    tracebacks = lab.notebook(page).locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    return [text for text in tracebacks.all_inner_texts() if "Traceback" in text]


def test_it_opens_on_the_first_notebook_and_a_switch_changes_the_picture(course):
    assert (
        course.evaluate("window.jupyterapp.shell.currentWidget.context.path")
        == "00_start_here.ipynb"
    )
    lab.run_all(course)
    panel = lab.notebook(course).locator(".gc-panel")
    panel.get_by_text("✕ Fails").wait_for()
    before = panel.locator("img").last.get_attribute("src")
    panel.get_by_role("button", name="False").click()
    panel.get_by_text("✓ Passes").wait_for()
    picture = panel.locator("img").last
    assert picture.get_attribute("src") != before and picture.evaluate("i => i.naturalWidth") > 100
    assert "y = y + 1" in panel.inner_text() and not errors(course)

    course.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.wait_until_idle(course)
    lab.run_all(course)
    panel.get_by_text("✕ Fails").wait_for()
    panel.get_by_role("button", name="False").click()
    panel.get_by_text("✓ Passes").wait_for()


def test_a_learner_who_errs_interrupts_and_repeats(course):
    lab.open_notebook(course, "07_case_stranded_template.ipynb")
    lab.run_all(course)
    notebook = lab.notebook(course)
    notebook.get_by_label("Half of it is on each GPU").check()
    assert notebook.get_by_text("Only the arguments of forward are split").is_visible()
    assert not notebook.get_by_text("It copies only what the module").is_visible()

    training = lab.run_cell(course, "for number in course.progress", wait=False)
    training.get_by_text("Training:").wait_for()
    course.wait_for_timeout(1000)
    lab.command(course, "notebook:interrupt-kernel")
    lab.wait_until_idle(course)
    assert "KeyboardInterrupt" in training.inner_text()
    for text in ("replicas = nn.parallel.replicate", "MISMATCH =", "for number in course.progress"):
        lab.run_cell(course, text)
    assert not errors(course)

    for old, new, verdict in (
        ("template.cuda()", "nn.Parameter(template)", "Not yet"),
        (
            "self.template = nn.Parameter(template)",
            "self.register_buffer('template', template)",
            "Passed",
        ),
    ):
        course.evaluate(
            f"""([old, replacement]) => {{
                const cell = {lab.CELLS}.map(cell => cell.model.sharedModel)
                    .find(cell => cell.source.includes('class Offsets'));
                cell.source = cell.source.replace(old, replacement);
            }}""",
            [old, new],
        )
        assert verdict in lab.run_cell(course, "class Offsets").inner_text()
