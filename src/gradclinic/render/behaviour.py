"""The few lines of JavaScript behind the controls.

They go into event attributes, which work alike in a cell's output, in a widget and on the site.
"""

from html import escape

# JupyterLab would take these keys for itself. Shift+Enter and its kin still run the cell.
KEEP_KEYS = """
if (/^(Arrow|Enter$| $|Home$|End$)/.test(event.key)
    && !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey)) event.stopPropagation();
"""

# After Shift+Enter, JupyterLab shows the cell's code and leaves a tall output below the window.
_REVEAL = """
const cell = this.closest('.jp-Cell'), next = cell && cell.nextElementSibling;
if (cell && [cell, next].some(each => each && each.matches('.jp-mod-active'))) setTimeout(() => {
    const top = this.closest('.gc-panel') || this.closest('.gc');
    top.scrollIntoView({block: top.offsetHeight > 350 ? 'start' : 'nearest'});
}, 150);
"""
_PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


def on(events: str, script: str) -> str:
    """Attributes that run `script` at each of the events."""
    return " ".join(f'on{event}="{escape(" ".join(script.split()))}"' for event in events.split())


def when_shown(script: str = "") -> str:
    """An unseen element that brings its output into view, and then runs `script`."""
    return f'<img hidden alt="" src="{_PIXEL}" {on("load", _REVEAL + script)}>'
