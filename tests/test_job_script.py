"""The jobs' script, as managed services call it."""

import pytest

from airflow_provider_pglogical.spark import job

URI = f"s3://lake/my log=1/jobs/{'a' * 32}/job.json"
GLUE = ["--job-bookmark-option", "job-bookmark-disable", "--JOB_RUN_ID", "jr_1", "true"]


@pytest.mark.parametrize(
    "arguments", [[URI], [*GLUE, "--job_uri", URI, "--JOB_NAME", "cdc"], [f"--job={URI}", *GLUE]]
)
def test_the_job_is_found_among_a_platforms_arguments(monkeypatch, arguments):
    ran = []
    monkeypatch.setattr(job, "main", lambda uri: ran.append(uri) or len(ran) - 1)
    job.script(arguments)  # success raises no SystemExit
    with pytest.raises(SystemExit, match="1"):
        job.script(arguments)
    assert ran == [URI, URI]


def test_without_a_job_the_script_says_so():
    with pytest.raises(SystemExit, match="No argument names a job"):
        job.script(GLUE)
