import numpy as np
from absl.testing import parameterized

from jaxort.ops.standard import regex

ALPHABET = list("ab Z09_.,-]^\\'\n\t\vé٣😀")
SIMPLE_PATTERNS = [
    " ",
    "é+",
    r"\.",
    r"\\+",
    r"\w+",
    r"\d",
    "[a-zA-Z0-9_]+",
    r"[^ \-,]+",
    r"[\]\w']",
    "\n",
]


class RegexTest(parameterized.TestCase):
    @parameterized.parameters(SIMPLE_PATTERNS)
    def test_re_and_re2_agree_on_simple_patterns(self, pattern):
        self.assertTrue(regex._SIMPLE_PATTERN.fullmatch(pattern))
        rng = np.random.default_rng(0)
        for length in range(60):
            text = "".join(rng.choice(ALPHABET, length))
            for function in regex.make_findall, regex.make_splitter:
                self.assertEqual(function(pattern)(text), function(f"(?:{pattern})")(text))

    @parameterized.parameters(r"\s", "[[:alpha:]]", "a|ab", "(a+)+b", r"\pL", ".", "a*", "[]a]")
    def test_other_patterns_use_re2(self, pattern):
        self.assertIsNone(regex._SIMPLE_PATTERN.fullmatch(pattern))
