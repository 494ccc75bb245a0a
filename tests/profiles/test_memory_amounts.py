import pytest

from trt_ext.profiles.profile import parse_bytes, parse_memory


@pytest.mark.parametrize("text", ["8.192 MB", "8,192MB", "8 192 MiB", "8'192 mb", "8\u202f192 MB"])
def test_megabytes_with_any_separator_of_thousands(text):
    assert parse_memory(text) == 8 * 2**30


def test_a_fraction_is_not_taken_for_thousands():
    assert parse_bytes("8.125 GB") == parse_bytes("8,125") == 8.125 * 2**30
    assert parse_bytes("0.500 MB") == parse_bytes(".5MB") == 2**19
    assert parse_bytes("1.2.3 MB") is parse_bytes("8 1 GB") is parse_bytes(". GB") is None
