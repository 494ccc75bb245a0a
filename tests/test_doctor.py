import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_ext.doctor import report, without_paths
from trt_ext.store.store import Store


@given(
    st.sampled_from(
        ["/home/", "/media/", "/mnt/c/Users/", "C:\\Users\\", "d:/", "\\\\nas\\", "~/../"]
    ),
    st.sampled_from(["ann", "Ann Smith", "ann.smith", "Ann O'Smith", "Ännsmith"]),
    st.sampled_from(["", "/webui", "\\my models\\a.ckpt"]),
    st.sampled_from(["{}", "Run: {} -m pip", "OSError('{}')", "PATH=a:{}. Then", '"{}": denied']),
)
def test_no_path_keeps_a_name(root, name, rest, sentence):
    text = without_paths(sentence.format(root + name + rest)).lower()
    assert "<path>" in text and "nn" not in text and "smith" not in text


@pytest.mark.parametrize("text", ["trtexec / tensorrt_rtx", "75/150 tokens, 3 it/s. Done."])
def test_other_slashes_stay(text):
    assert without_paths(text) == text


def test_the_report_does_not_say_where_the_store_is(tmp_path):
    text = report(Store(tmp_path / "Zoë"))
    assert "Zoë" not in text and tmp_path.name not in text and "not all ASCII" in text
