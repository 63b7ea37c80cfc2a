"""The script of all Spark jobs: `spark-submit main.py JOB_URI`."""

import sys

from airflow_provider_pglogical.spark import job

if __name__ == "__main__":
    job.script(sys.argv[1:])
