"""A local job is started without Iceberg's JARs, which saves seconds.

If the SQL writer needs them after all, the job stops as a killed one does, and is started again.
"""

WITHHELD = "spark.pglogical.jarsWithheld"
STARTING_AGAIN = "The job needs its sink's JARs after all, and starts again with them"


class JarsNeeded(BaseException):
    """Ends the whole job. It is no `Exception`, which would stop one table alone."""
