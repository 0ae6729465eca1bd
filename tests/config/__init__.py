import re

from alf_lite.config.reading import SHIPPED


def narrow(name):
    """Bindings that make a shipped config cheap, where it has macros for its widths."""
    macros = re.findall(r"^\w*WIDTH(?= =)", (SHIPPED / name).read_text(encoding="utf-8"), re.MULTILINE)
    return [f"{macro} = 8" for macro in macros]
