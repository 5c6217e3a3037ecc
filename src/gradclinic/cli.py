"""The `gradclinic` command."""

import argparse
import sys
from pathlib import Path


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradclinic", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script under trace(), as python would")
    run.add_argument("--strict", action="store_true", help="raise at the write itself")
    run.add_argument(
        "--gpus", type=int, metavar="N", help="N GPUs, virtual unless there are enough"
    )
    run.add_argument(
        "--report", type=Path, metavar="FILE.html", help="write all findings to a page"
    )
    run.add_argument("-m", action="store_true", help="the script is a module's name")
    run.add_argument(
        "script", nargs=argparse.REMAINDER, help="a file or a directory, and its arguments"
    )
    lab = commands.add_parser(
        "lab",
        help="copy the course to a folder and open it",
        epilog="Further options go to JupyterLab, as in --no-browser or --port 9000.",
    )
    lab.add_argument("folder", nargs="?", type=Path, default=Path("gradclinic-course"))

    words = sys.argv[1:] if argv is None else argv
    forwarded: list[str] = []
    if words[:1] == ["lab"] and not {"-h", "--help"} & set(words):
        first_option = next((n for n, word in enumerate(words) if word[:1] == "-"), len(words))
        words, forwarded = words[:first_option], words[first_option:]
    options = parser.parse_args(words)

    if options.command == "lab":
        from .lab import open_course

        try:
            return open_course(options.folder, forwarded)
        except OSError as error:
            lab.error(f"cannot open the course in {options.folder}: {error}")
    command = options.script[options.script[:1] == ["--"] :]
    if not command:
        run.error("name the script to run")
    if not options.m and not Path(command[0]).exists():
        run.error(f"cannot open {command[0]!r}: no such file")
    if options.gpus is not None and not 1 <= options.gpus <= 64:
        run.error(f"--gpus takes a number from 1 to 64, not {options.gpus}")
    report = options.report and options.report.resolve()
    if report and report.suffix.lower() not in (".html", ".htm"):
        run.error(f"--report needs a name that ends in .html, not {str(options.report)!r}")
    if report and (report.is_dir() or not report.parent.is_dir()):
        run.error(f"cannot write {str(options.report)!r}: it is a folder, or its folder is missing")
    from .script import Run

    return Run(options.strict, report).script(command, options.m, options.gpus)
