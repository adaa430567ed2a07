"""What the named colours look like. In Textual's own, red is close to magenta, and yellow fades into a light screen."""

from rich.terminal_theme import TerminalTheme


def _theme(background: str, foreground: str, colours: str) -> TerminalTheme:
    """`colours` are red, green, yellow, blue, magenta and cyan."""
    back, fore, *named = [
        (rgb[0], rgb[1], rgb[2]) for rgb in map(bytes.fromhex, [background, foreground, *colours.split()])
    ]
    return TerminalTheme(back, fore, [back, *named, fore])


DARK = _theme("121212", "e0e0e0", "ff6b6b 7bd88f f5c35b 7aa2f7 d79bf7 5ccfe6")
LIGHT = _theme("e0e0e0", "1f1f1f", "b3261e 1b6b2a 855400 1a4fb4 8626a8 00637a")
