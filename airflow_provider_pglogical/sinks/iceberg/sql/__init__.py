"""The SQL writer: Spark writes an Iceberg table's files, through Iceberg's JAR.

It is for what PyIceberg cannot reach. The kernel's tasks and Spark's queries pass rows to each
other through a `spool`.
"""
