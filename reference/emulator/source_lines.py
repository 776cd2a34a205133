"""Reads a module's `.file` and `.loc` directives, which say where each instruction was compiled from."""

import linecache
import re

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
_PLACE = r"(\d+)\s+(\d+)\s+(\d+)"
_LOC = re.compile(rf"\s*\.loc\s+{_PLACE}(?:.*inlined_at\s+{_PLACE})?")


def source_lines(module: str, entry_line: int) -> list[str]:
    """Returns "file:line" for each line number of a module, or "" where that is not known.

    Code inlined from another file than the kernel's gets the line that called it, which its author knows.
    """
    files = dict(_FILE.findall(module))
    known: dict[tuple[str, ...], str] = {}
    lines = module.split("\n")
    own_file = next((found[1] for text in lines[entry_line:] if (found := _LOC.match(text))), None)
    sources, source, inline = [""], "", False
    for text in lines:
        if ".func" in text or ".entry" in text:
            source = ""
        elif "inline asm" in text:  # LLVM numbers the lines of a snippet as if they followed its source line.
            inline = "begin" in text
        elif not inline and (found := _LOC.match(text)):
            place, caller = found.groups()[:3], found.groups()[3:]
            file, line, _ = place
            if file != own_file and caller in known:
                source = known[caller]
            elif line != "0" and (file == own_file or not source):
                source = f"{files.get(file)}:{line}"
            known[place] = source
        sources.append(source)
    return sources


def quoted(source: str) -> str:
    """Returns the text at "file:line" on a line of its own, or "". In Jupyter the path alone says nothing."""
    file, _, line = source.rpartition(":")
    text = linecache.getline(file, int(line or 0)).strip()
    return text and f"\n    {text}"
