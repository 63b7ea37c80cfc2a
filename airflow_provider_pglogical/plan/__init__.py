"""What a job is to do. The Airflow task and the Spark driver both work that out."""
