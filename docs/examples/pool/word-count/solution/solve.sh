#!/bin/sh
cat > /workspace/words.py <<'END'
import re
from collections import Counter


def count_words(text):
    return dict(Counter(re.findall("[a-z]+", text.lower())))
END
