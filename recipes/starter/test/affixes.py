def starts_with(word, prefix):
    """Return True if the word starts with the prefix."""
    return word[: len(prefix)] == prefix


def ends_with(word, suffix):
    """Return True if the word ends with the suffix."""
    return word[-len(suffix) :] == suffix


def full_name(first_name, last_name):
    """Return the first and last name with a space between."""
    return first_name + " " + last_name


def file_name(name, extension):
    """Join the name and the extension with a dot."""
    return f"{name}.{extension}"


def replace_letter(word, old, new):
    """Replace each old letter in the word with new."""
    return word.replace(old, new)
