def reverse_word(word):
    """Return the word reversed."""
    return word[::-1]


def is_palindrome(word):
    """Return True if the word is a palindrome."""
    return word == word[::-1]


def repeat_word(word, k):
    """Return the word repeated k times."""
    return word * k


def first_letter(word):
    """Return the first letter of the word."""
    return word[0]


def last_letter(word):
    """Return the last letter of the word."""
    return word[-1]


def first_word(sentence):
    """Return the first word of the sentence."""
    return sentence.split()[0]


def last_word(sentence):
    """Return the last word of the sentence."""
    return sentence.split()[-1]


def is_vowel(letter):
    """Return True if the letter is a vowel."""
    return letter in "aeiou"


def remove_vowels(word):
    """Return the word without its vowels."""
    return "".join(c for c in word if c not in "aeiou")
