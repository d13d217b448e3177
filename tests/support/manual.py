"""The code in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "docs" / "recipes.md"
FRAMEWORKS = ROOT / "docs" / "frameworks.md"


def snippets_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def recipes():
    """Each recipe's code by its heading."""
    _, *sections = RECIPES.read_text(encoding="utf-8").split("\n## ")
    return {section.partition("\n")[0]: "".join(snippets_in(section)) for section in sections}
