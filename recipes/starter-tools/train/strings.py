def second_letter(word):
    """Return the second letter of the word."""
    return word[1]


def first_three_letters(word):
    """Return the first three letters of the word."""
    return word[:3]


def last_two_letters(word):
    """Return the last two letters of the word."""
    return word[-2:]


def without_first_letter(word):
    """Return the word without its first letter."""
    return word[1:]


def without_last_letter(word):
    """Return the word without its last letter."""
    return word[:-1]


def double_word(word):
    """Return the word repeated twice."""
    return word * 2


def letter_at(word, k):
    """Return the letter at index k."""
    return word[k]


def is_short_word(word):
    """Return True if the word has fewer than four letters."""
    return len(word) < 4


def has_length(word, k):
    """Return True if the word has exactly k letters."""
    return len(word) == k


def second_word(sentence):
    """Return the second word of the sentence."""
    return sentence.split()[1]


def reverse_words(sentence):
    """Return the sentence with its words in reverse order."""
    return " ".join(sentence.split()[::-1])


def has_word(sentence, word):
    """Return True if the word is in the sentence."""
    return word in sentence.split()


def is_consonant(letter):
    """Return True if the letter is not a vowel."""
    return letter not in "aeiou"


def only_vowels(word):
    """Return the vowels of the word."""
    return [c for c in word if c in "aeiou"]


def remove_letter(word, letter):
    """Return the word without the letter."""
    return "".join(c for c in word if c != letter)


def word_lengths(words):
    """Return the length of each word."""
    return [len(word) for word in words]


def short_words(words, k):
    """Return the words with fewer than k letters."""
    return [word for word in words if len(word) < k]


def reverse_each(words):
    """Return each word reversed."""
    return [word[::-1] for word in words]


def words_with(words, letter):
    """Return the words that contain the letter."""
    return [word for word in words if letter in word]


def stars(n):
    """Return a string of n stars."""
    return "*" * n


def next_letter(letter):
    """Return the next letter of the alphabet."""
    return chr(ord(letter) + 1)


def double_letters(word):
    """Return the word with each letter doubled."""
    return "".join(c * 2 for c in word)
