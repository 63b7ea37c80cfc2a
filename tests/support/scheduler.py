"""Follow the runs of a real Airflow through its REST API."""

from dev.process import wait_for


class Driver:
    def __init__(self, airflow):
        self.api = airflow.api

    def runs(self, dag, **wanted):
        runs = self.api("GET", f"/dags/{dag}/dagRuns?order_by=logical_date")["dag_runs"]
        assert not [run["dag_run_id"] for run in runs if run["state"] == "failed"]
        return [run for run in runs if wanted.items() <= run.items()]

    def wait(self, dag, count, **wanted):
        def done():
            return (
                len(succeeded := self.runs(dag, state="success", **wanted)) >= count and succeeded
            )

        return wait_for(done, f"{count} runs of {dag} with {wanted}", 600, pause=2)

    def task(self, run, task, rest=""):
        return self.api(
            "GET", f"/dags/{run['dag_id']}/dagRuns/{run['dag_run_id']}/taskInstances/{task}{rest}"
        )
