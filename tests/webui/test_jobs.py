from hypothesis import given
from hypothesis import strategies as st

from trt_ext.convert import Row
from trt_ext.webui.jobs import Job

STAGE = st.lists(st.floats(0, 1), max_size=4)


@given(st.lists(st.lists(STAGE, max_size=5), min_size=1, max_size=3), st.integers(1, 4))
def test_progress_never_goes_back(files, stages):
    job = Job("", lambda job: "", stages=stages, files=len(files))
    seen = [job.done]
    for file in files:
        for stage in file:
            job.begin("")
            for done in stage:
                job.update(done, "")
                seen.append(job.done)
        job.add_row(Row("", "built"))
        seen.append(job.done)
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)


def test_stages_share_the_bar():
    job = Job("", lambda job: "", stages=4)
    for expected in (0.25, 0.5, 0.75, 1):
        job.begin("")
        job.update(1, "")
        assert job.done == expected
