"""The `gradclinic` command."""

import argparse
import sys
from pathlib import Path


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradclinic", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script under trace(), as python would")
    run.add_argument("--strict", action="store_true", help="raise at the write itself")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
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
    if not options.script:
        run.error("name the script to run")
    if not Path(options.script[0]).is_file():
        run.error(f"cannot open {options.script[0]!r}: no such file")
    from .script import run_script

    return run_script(options.script, options.strict)
