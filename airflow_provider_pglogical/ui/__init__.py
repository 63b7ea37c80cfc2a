"""The status page in Airflow's UI."""
