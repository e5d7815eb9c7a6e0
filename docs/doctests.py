"""Shows the examples in docstrings as code, where Markdown would take them for quotations."""

import re

import griffe


class Fenced(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.MULTILINE
            )
