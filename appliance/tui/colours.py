"""The RGB values of the named colours, for the dark theme and the light one.

Textual's defaults are replaced because its red is close to magenta, and its yellow fades into a light screen.
"""

from rich.terminal_theme import TerminalTheme


def _rgb(hexadecimal: str) -> tuple[int, int, int]:
    red, green, blue = bytes.fromhex(hexadecimal)
    return red, green, blue


def _theme(background: str, foreground: str, colours: str) -> TerminalTheme:
    """Build a theme from hexadecimal colours. `colours` lists red, green, yellow, blue, magenta and cyan."""
    ansi_colours = [background, *colours.split(), foreground]
    return TerminalTheme(_rgb(background), _rgb(foreground), [_rgb(colour) for colour in ansi_colours])


DARK = _theme(background="121212", foreground="e0e0e0", colours="ff6b6b 7bd88f f5c35b 7aa2f7 d79bf7 5ccfe6")
LIGHT = _theme(background="e0e0e0", foreground="1f1f1f", colours="b3261e 1b6b2a 855400 1a4fb4 8626a8 00637a")
