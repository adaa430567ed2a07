def spell_backwards(word):
    """Return the word backwards."""
    result = ""
    for c in word:
        result = c + result
    return result


def triple_letters(word):
    """Return the word with each letter three times."""
    result = ""
    for c in word:
        result += c * 3
    return result


def join_words(words):
    """Return the words joined together."""
    result = ""
    for word in words:
        result += word
    return result


def acronym(words):
    """Return the first letters, joined together."""
    result = ""
    for word in words:
        result += word[0]
    return result


def keep_vowels(word):
    """Return only the vowels of the word."""
    result = ""
    for c in word:
        if c in "aeiou":
            result += c
    return result


def remove_spaces(sentence):
    """Return the sentence without spaces."""
    result = ""
    for char in sentence:
        if char != " ":
            result += char
    return result


def echo(word, k):
    """Return the word repeated k times."""
    result = ""
    for _ in range(k):
        result += word
    return result
