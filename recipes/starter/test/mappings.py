def has_key(mapping, key):
    """Return True if the dictionary has the key."""
    return key in mapping.keys()


def get_or_zero(mapping, key):
    """Return the value for key, or 0 if it is missing."""
    return mapping.get(key, 0)


def get_or_default(mapping, key, default):
    """Return the value for key, or default if it is missing."""
    if key in mapping:
        return mapping[key]
    return default


def invert(mapping):
    """Return a dictionary with keys and values swapped."""
    return {value: key for key, value in mapping.items()}


def list_keys(mapping):
    """Return the list of the dictionary's keys."""
    return [pair[0] for pair in mapping.items()]


def list_values(mapping):
    """Return the list of the dictionary's values."""
    return [value for key, value in mapping.items()]


def make_dict(keys, values):
    """Return a dictionary that maps keys to values."""
    return dict(zip(keys, values))


def set_value(mapping, key, value):
    """Set key to value and return the dictionary."""
    mapping[key] = value
    return mapping
