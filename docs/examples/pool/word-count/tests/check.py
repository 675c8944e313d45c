from words import count_words

assert count_words("The cat, the hat.") == {"the": 2, "cat": 1, "hat": 1}
