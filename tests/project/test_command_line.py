import subprocess
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from support import IN_PLACE, NOTEBOOKS

from gradclinic import cli, lab
from gradclinic.course import torchrun

START = "import sys, torch\ny = torch.ones(2, requires_grad=True).exp()\n"
SILENT, LOUD = "y.data.zero_()\ny.sum().backward()\n", "y += 1\ny.sum().backward()\n"


def run(folder, body, *arguments, options=()):
    (folder / "train.py").write_text(START + body)
    command = [sys.executable, "-m", "gradclinic", "run", *options, str(folder / "train.py")]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


def test_a_script_runs_as_python_would(tmp_path):
    (tmp_path / "neighbour.py").write_text("value = 7")
    body = "import neighbour\nprint(__name__, neighbour.value, sys.argv[1:])\n"
    body += "y.sum().backward()\n"
    done = run(tmp_path, body, "--strict", "--", "-h")
    assert done.returncode == 0
    assert done.stderr == "\ngradclinic:\n1 backward pass watched, 0 conflicts.\n"
    assert done.stdout == "__main__ 7 ['--strict', '--', '-h']\n"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (SILENT, 3),
        (SILENT + "sys.exit(7)", 7),
        (LOUD, 1),
        ("y += 1\ntry: y.sum().backward()\nexcept RuntimeError: pass", 0),
    ],
)
def test_one_report_and_the_exit_status(tmp_path, body, status):
    done = run(tmp_path, body)
    assert done.returncode == status and done.stdout == ""
    assert done.stderr.count("written  train.py:3") == 1 and "script.py" not in done.stderr


def test_an_incomplete_trace_says_so(tmp_path):
    idle = run(tmp_path, "")
    assert idle.returncode == 0 and "no backward pass ran" in idle.stderr
    fault = "from gradclinic.tracing.sites import Locator\nLocator.locate = None\n"
    broken = run(tmp_path, fault + "y.sum().backward()")
    assert broken.returncode == 4 and "This trace is incomplete" in broken.stderr


def test_strict(tmp_path):
    done = run(tmp_path, "y += 1\nprint('after')", options=["--strict"])
    assert done.returncode == 1 and "stopped at this write" in done.stderr and not done.stdout


def in_folder(folder, *words):
    command = [sys.executable, "-m", "gradclinic", "run", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("words", [["-m", "app"], ["app"], ["--", "app/__main__.py"]])
def test_a_module_a_directory_and_two_dashes_are_as_pythons(tmp_path, words):
    (tmp_path / "app").mkdir()
    show = "import sys\nprint(__name__, __package__, sys.argv, sys.path[0])"
    (tmp_path / "app" / "__main__.py").write_text(show)
    command = [*words, "-m", "--gpus", "--"]
    python = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True
    )
    ours = in_folder(tmp_path, *command).stdout.replace(f"{tmp_path}/", "")
    assert ours == python.stdout.replace(f"{tmp_path}/", "") != ""


def test_gpus_threads_and_a_file_that_is_edited_meanwhile(tmp_path):
    edit = "open(__file__, 'w').write('# moved\\n' * 9)\n"
    (tmp_path / "helper.py").write_text(START + edit + SILENT)
    (tmp_path / "train.py").write_text(
        "import threading, torch, helper\nprint(torch.cuda.device_count())\n"
        "threading.Thread(target=threading.main_thread().join).start()\n"
    )
    done = in_folder(tmp_path, "--gpus", "3", "train.py")
    assert (done.returncode, done.stdout) == (3, "3\n") and "y.data.zero_()" in done.stderr


def test_what_pytest_captured_is_repeated_and_the_report_is_one_safe_page(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    body = "    y = torch.ones(2, requires_grad=True).exp()  # <script>\n"
    body += "    y.data.zero_()\n    y.sum().backward()\n"
    (tmp_path / "test_it.py").write_text(f"import torch\ndef test_mine():\n{body}")
    done = in_folder(tmp_path, "--report", "out.html", "-m", "pytest", "-q")
    assert done.returncode == 3 and "1 backward pass watched, 1 conflict (1 silent)" in done.stderr
    assert "In test_it.py::test_mine:\nSilently wrong" in done.stderr
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "test_mine" in page and page.count('src="data:image/svg') == 2
    assert "&lt;script&gt;" in page and "<script" not in page and 'src="http' not in page


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--gpus", "0"], "from 1 to 64"),
        (["--report", "train.py"], "ends in .html"),
        (["--report", "missing/out.html"], "folder is missing"),
    ],
)
def test_a_bad_option_is_refused_before_the_script_runs(capsys, words, cause):
    with pytest.raises(SystemExit):
        cli.main(["run", *words, __file__])
    assert cause in capsys.readouterr().err


def test_a_missing_script(capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", "missing.py"])
    assert "missing.py" in capsys.readouterr().err


def test_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(START + SILENT)
    with pytest.raises(RuntimeError, match=r"gradclinic \(rank \d\):\nSilently wrong"):
        torchrun("-m", "gradclinic", "run", tmp_path / "train.py")


def test_lab_never_overwrites(tmp_path):
    folder = tmp_path / "a folder" / "course"
    assert lab.copy_course(folder) == []
    (folder / NOTEBOOKS[1].name).write_text("mine")
    (folder / NOTEBOOKS[2].name).unlink()
    assert lab.copy_course(folder) == [NOTEBOOKS[1].name]
    assert (folder / NOTEBOOKS[1].name).read_text() == "mine"
    assert sorted(path.name for path in folder.iterdir()) == [path.name for path in NOTEBOOKS]


def test_lab_on_a_file_is_a_clear_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        cli.main(["lab", str(tmp_path / "file")])
    assert "cannot open the course" in capsys.readouterr().err


@pytest.fixture
def shell():
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext gradclinic\n" + START, store_history=True)
    yield shell
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("body", [LOUD, SILENT])
def test_the_magic_shows_report_timeline_and_graph(shell, body):
    number = shell.execution_count
    with capture_output() as captured:
        result = shell.run_cell("%%trace\ny = y.exp()\n" + body, store_history=True)
    page = captured.outputs[0].data["text/html"]
    assert f"cell [{number}], line 3" in page and page.count("<img") == 2
    assert (IN_PLACE in str(result.error_in_exec)) == (body == LOUD)


def test_the_magic_keeps_the_cells_names_and_value(shell):
    with capture_output() as captured:
        assert shell.run_cell("%%trace\nanswer = 41\nanswer + 1").result == 42
    assert shell.user_ns["answer"] == 41 and "no backward" in captured.outputs[0].data["text/html"]


def test_steps_leaves_the_cells_names_and_value(shell):
    with capture_output() as captured:
        assert shell.run_cell("%%steps\nz = torch.ones(2)\nz += 1\nz.tolist()").result == [2, 2]
    assert "Step 1 of 3" in captured.outputs[0].data["text/html"]
    assert shell.user_ns["z"]._version == 1


@pytest.mark.parametrize(
    ("flags", "body", "raised"),
    [
        ("", LOUD, RuntimeError),
        ("--fails", LOUD, type(None)),
        ("--fails", "1 / 0", ZeroDivisionError),
        ("--fails", "y.sum().backward()", AssertionError),
        ('--fails "by zero"', "1 / 0", type(None)),
    ],
)
def test_steps_are_shown_and_only_an_expected_error_is_forgiven(shell, flags, body, raised):
    with capture_output() as captured:
        result = shell.run_cell(f"%%steps {flags}\ny = y.exp()\n{body}")
    assert type(result.error_in_exec) is raised
    assert "Step 1 of" in captured.outputs[0].data["text/html"]
