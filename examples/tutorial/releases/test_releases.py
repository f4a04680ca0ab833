import unittest

from releases import latest


class Latest(unittest.TestCase):
    def test_pre_releases_do_not_count(self) -> None:
        self.assertEqual(latest(["1.0", "2.0rc1"]), "1.0")

    def test_numbers_are_compared_as_numbers(self) -> None:
        self.assertEqual(latest(["1.9", "1.10"]), "1.10")

    def test_a_post_release_follows_its_release(self) -> None:
        self.assertEqual(latest(["1.0", "1.0.post1"]), "1.0.post1")
