import tempfile
import unittest
from pathlib import Path

from wordcount import commonest, write_report


class WordCount(unittest.TestCase):
    def test_case_and_punctuation_are_ignored(self) -> None:
        self.assertEqual(commonest("Oak, oak; OAK!"), [("oak", 3)])

    def test_ties_are_alphabetical(self) -> None:
        self.assertEqual(commonest("yew elm yew ash", 2), [("yew", 2), ("ash", 1)])

    def test_an_apostrophe_stays_inside_its_word(self) -> None:
        self.assertEqual(commonest("'winter's'"), [("winter's", 1)])

    def test_numbers_are_not_words(self) -> None:
        self.assertEqual(commonest("7 14 21"), [])

    def test_the_report_has_a_header(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, report = Path(folder, "text"), Path(folder, "report")
            source.write_text("hazel hazel")
            write_report(source, report)
            self.assertEqual(report.read_text(), "word,count\nhazel,2\n")
