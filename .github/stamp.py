"""Writes the project's address into the badges and the notebooks' set-up cells.

`python run.py stamp https://github.com/OWNER/NAME` sets the address in pyproject.toml first.
"""

import json
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BADGES = re.compile(r"<!-- badges -->.*?<!-- /badges -->", re.DOTALL)


def badges(address, notebook):
    if not address:
        return "<!-- badges --><!-- /badges -->"
    project, path = address.removeprefix("https://github.com/"), f"notebooks/{notebook}"
    colab, binder = "https://colab.research.google.com", "https://mybinder.org"
    return (
        f"<!-- badges -->\n\n[![Open in Colab]({colab}/assets/colab-badge.svg)]"
        f"({colab}/github/{project}/blob/main/{path})\n"
        f"[![Open in Binder]({binder}/badge_logo.svg)]"
        f"({binder}/v2/gh/{project}/main?urlpath=lab/tree/{path})\n\n<!-- /badges -->"
    )


def rewrite(path, change):
    path.write_text(change(path.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")


def stamp_notebook(path, address):
    def change(text):
        notebook = json.loads(text)
        for cell in notebook["cells"]:
            source = BADGES.sub(badges(address, path.name), "".join(cell["source"]))
            source = re.sub(r'ADDRESS = ".*"', f'ADDRESS = "{address}"', source)
            cell["source"] = source.splitlines(keepends=True)
        return json.dumps(notebook, indent=1, ensure_ascii=False, sort_keys=True) + "\n"

    rewrite(path, change)


def main(arguments):
    settings = ROOT / "pyproject.toml"
    stored = tomllib.loads(settings.read_text(encoding="utf-8"))["tool"]["gradclinic"]["address"]
    address = (arguments[0] if arguments else stored).rstrip("/").removesuffix(".git")
    if arguments[1:] or not re.fullmatch(r"(https://github\.com/[\w.-]+/[\w.-]+)?", address):
        sys.exit(f"Give one address like https://github.com/OWNER/NAME, not {arguments or stored}.")
    rewrite(settings, lambda text: re.sub(r'(?m)^address = ".*"', f'address = "{address}"', text))
    notebooks = sorted((ROOT / "notebooks").glob("*.ipynb"))
    for path in notebooks:
        stamp_notebook(path, address)
    rewrite(ROOT / "README.md", lambda text: BADGES.sub(badges(address, notebooks[0].name), text))
    print(f"Stamped {address}." if address else "There is no address, so there are no badges.")


if __name__ == "__main__":
    main(sys.argv[1:])
