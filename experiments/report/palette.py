"""Colours that stay apart, also for colour-blind readers."""

from typing import Any

# Okabe and Ito (2008), without the yellow, which is faint on white.
SAFE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")


def line_style(index: int) -> dict[str, Any]:
    """28 lines differ in colour or dashes, and neighbours in both."""
    return {"color": SAFE[index % len(SAFE)], "linestyle": DASHES[index % len(DASHES)]}
