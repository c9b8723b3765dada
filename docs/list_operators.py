"""Writes the table of operators.md from the registry."""

import collections
import re
from pathlib import Path

import onnx

from jaxort.ops import catalog, registry  # noqa: F401

PAGE = Path(__file__).with_name("operators.md")


def format_table() -> str:
    families = collections.defaultdict(list, {("ai.onnx", "shapes"): ["Constant"]})
    for (domain, name), (operator, *_) in registry.OPERATORS.items():
        if domain != registry.INTERNAL and not operator.is_custom:
            module = getattr(operator.function, "func", operator.function).__module__
            is_standard = domain or onnx.defs.has(name)
            family = module.rpartition(".")[2].replace("_", " ") if is_standard else "not standard"
            families[domain or "ai.onnx", family].append(name)
    rows = [
        f"| {domain} | {family} | {' '.join(f'`{name}`' for name in sorted(names))} |"
        for (domain, family), names in sorted(families.items())
    ]
    return "\n".join(["| domain | family | operators |", "|---|---|---|", *rows])


def update_page(page: str) -> str:
    return re.sub(r"(?s)(?<=this table\. -->\n).*(?=<!-- End)", f"\n{format_table()}\n\n", page)


if __name__ == "__main__":
    PAGE.write_text(update_page(PAGE.read_text("utf-8")), "utf-8")
