"""A console for text that users wrote."""

from typing import Any

import rich.console
from rich.text import Text

from ..errors import printable


class Console(rich.console.Console):
    """Neither markup nor a control code in a name has any effect."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)
        if not self.is_terminal:
            self.width = 160

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)
