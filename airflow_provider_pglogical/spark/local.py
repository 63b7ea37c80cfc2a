"""Start local Spark's Python processes from the installed PySpark, which is compiled.

Spark puts archives of PySpark's sources first on the path. Each process would compile them anew,
and that takes seconds. This module is the driver's script, and the workers' daemon.
"""

import gc
import re
import sys


def without_archives(paths: list[str]) -> list[str]:
    return [path for path in paths if not re.search(r"/(pyspark|py4j-[^/]*)\.zip$", path)]


if __name__ == "__main__":
    sys.path[:] = without_archives(sys.path)
    if __spec__:  # Spark runs its daemon as a module
        import pyspark.daemon

        import airflow_provider_pglogical.kernel.from_plan  # noqa: F401

        gc.freeze()  # each worker is a fork, and inherits what has been imported
        pyspark.daemon.manager()  # type: ignore[no-untyped-call]
    else:
        from airflow_provider_pglogical.spark.job import script

        script(sys.argv[1:])
