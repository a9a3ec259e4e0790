"""Runs the Python code of a page.

A page's ```python blocks are one module, run from top to bottom in an empty directory, with the default
store and no broker. `await` works at the top level, and a block shows its claim with `assert`.

- A block that opens with ```python notest is a fragment. It is only compiled.
- A block that opens with ```python script is a program of its own. It is run from a file, and must succeed.
- Functions named `test_*` that take no argument are called at the end.
"""

import ast
import asyncio
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

from tests.support.stacks import ROOT

MANUAL = ROOT / "docs"
PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")),
    *sorted(MANUAL.rglob("*.md")),
]

_BLOCK = re.compile(r"^```py(?:thon)?\b([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


async def run(page):
    text, module = page.read_text(), types.ModuleType("page")
    sys.modules[module.__name__] = module
    try:
        for block in _BLOCK.finditer(text):
            flags, source = block.groups()
            # The padding gives a traceback the page's own line numbers.
            padded = "\n" * text.count("\n", 0, block.start(2)) + source
            code = compile(padded, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if "script" in flags.split():
                await asyncio.to_thread(_run_script, padded)
            elif "notest" not in flags.split():
                await _finish(eval(code, vars(module)))
        for name, value in list(vars(module).items()):
            if name.startswith("test_") and not inspect.signature(value).parameters:
                await _finish(value())
    finally:
        del sys.modules[module.__name__]


def _run_script(source):
    (script := Path("script.py")).write_text(source)
    subprocess.run([sys.executable, script], check=True, timeout=60)


async def _finish(value):
    if inspect.iscoroutine(value):
        await value
