"""Run the example DAG on a throwaway shop, and show the lake beside the source."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.table import Table

from dev import standalone
from dev.lake import iceberg_table
from dev.postgres import Server

HERE = Path(__file__).parent
ROUNDS = [
    """INSERT INTO customers VALUES (3, 'Hill Bakery', 'Graz');
       INSERT INTO orders (customer_id, amount) VALUES (3, 55.00);
       UPDATE orders SET status = 'paid' WHERE id <= 2;""",
    """DELETE FROM orders WHERE id = 3;
       UPDATE customers SET id = 20, city = 'Oslo' WHERE id = 2;""",
]
console = Console(highlight=False, markup=False)


def airflow(env: dict[str, str], title: str, *arguments: str) -> str:
    with console.status(title):
        done = subprocess.run(
            ["airflow", *arguments], env=env, capture_output=True, text=True, timeout=900
        )
    if done.returncode:
        sys.exit(f"airflow {' '.join(arguments)} failed:\n{(done.stdout + done.stderr)[-5000:]}")
    return done.stdout


def show(server: Server, data: Path) -> None:
    for name in ("customers", "orders"):
        source = server.query(f"SELECT * FROM {name} ORDER BY id", database="shop")
        rows = iceberg_table(data / "lake/public" / name).scan().to_arrow()
        lake = sorted(tuple(row.values()) for row in rows.drop_columns("_cdc_rescued").to_pylist())
        table = Table(f"{name} in PostgreSQL", f"{name} in Iceberg")
        for pair in zip_longest(source, lake, fillvalue=()):
            table.add_row(*(", ".join(map(str, row)) for row in pair))
        console.print(table)
        if source != lake:
            sys.exit(f"{name} differs.")


def show_history(env: dict[str, str], data: Path) -> None:
    console.rule("A history of the orders, from the same log")
    env = env | {"PYTHONPATH": str(standalone.DAGS)}
    airflow(env, "Filling a history table", "pglogical", "sync", str(HERE / "shop_history.py"))
    versions = iceberg_table(data / "lake/public/orders_history").scan().to_arrow()
    table = Table("id", "status", "valid from", "valid to", "began by", "ended by")
    for row in versions.sort_by(
        [("id", "ascending"), ("_cdc_commit_lsn", "ascending")]
    ).to_pylist():
        times = (row[f"_cdc_valid_{edge}"] for edge in ("from", "to"))
        period = (f"{time:%X}" if time else "" for time in times)
        table.add_row(
            str(row["id"]), row["status"], *period, row["_cdc_operation"], row["_cdc_ended_by"]
        )
    console.print(table)


def run_rounds(server: Server, env: dict[str, str], data: Path) -> None:
    airflow(env, "Setting up Airflow", "db", "migrate")
    for changes in ["", *ROUNDS]:
        console.rule("Changes" if changes else "First load")
        console.print(*(line.strip() for line in changes.splitlines()), sep="\n")
        server.script(changes, "shop")
        airflow(env, "Running the DAG shop_cdc", "dags", "test", "shop_cdc")
        show(server, data)
    console.print(airflow(env, "", "pglogical", "status", str(standalone.DAGS / "shop.py")))
    show_history(env, data)


def run_ui(server: Server, env: dict[str, str], minutes: int) -> None:
    with contextlib.ExitStack() as stack:
        with console.status("Starting Airflow"):
            ui = stack.enter_context(
                standalone.Standalone(env | {"SHOP_SCHEDULE": "*/5 * * * *"}, server)
            )
            ui.unpause("shop_continuous")
        stack.enter_context(server.pgbench("shop", "-R", 5, "-f", HERE / "shop_traffic.sql"))
        console.print(f"Open {ui.url}/dags/shop_continuous/plugin/pglogical", soft_wrap=True)
        console.print(f"Log in as admin, with the password {ui.passwords['admin']}")
        console.print(f"Everything stops on Ctrl-C, or in {minutes} minutes.")
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(minutes * 60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ui", action="store_true", help="run Airflow's UI, under live writes")
    parser.add_argument("--minutes", type=int, default=60, help="how long the UI stays up")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pglogical-demo-") as folder, Server() as server:
        data = Path(folder)
        server.query("CREATE DATABASE shop")
        server.script((HERE / "shop.sql").read_text(), "shop")
        # Nothing of the user's own Airflow may leak in.
        env = {key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")}
        env |= standalone.environment(data / "airflow")
        env |= {"AIRFLOW_CONN_SHOP_DB": server.uri("shop"), "SHOP_DATA": folder}
        if args.ui:
            run_ui(server, env, args.minutes)
        else:
            run_rounds(server, env, data)


if __name__ == "__main__":
    main()
