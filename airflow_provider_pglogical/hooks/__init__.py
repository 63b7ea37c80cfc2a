"""Airflow's connections, turned into what the steps need."""
