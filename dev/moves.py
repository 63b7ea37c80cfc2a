"""Move databases from one server to another, as an operator does."""

from dev.postgres import Server


def upgrade(old: Server, new: Server) -> None:
    """With pg_upgrade. The old server is stopped for good, and the new one is yet to be started."""
    old.query("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    old.run("pg_ctl", "stop", "-D", old.data, "-m", "fast")
    new.run("pg_checksums", "--disable", new.data)  # 18 turns them on by default
    places = ["-b", old.programs, "-d", old.data, "-D", new.data, "-s", new.folder]
    new.run("pg_upgrade", *places, "-U", "postgres", "--no-sync")


def restore(old: Server, new: Server, database: str) -> None:
    """With pg_dump and pg_restore. The database gets its settings too."""
    dump = new.folder / f"{database}.dump"
    new.run("pg_dump", "--format=custom", "--file", dump, old.uri(database))
    new.run("pg_restore", "--create", "--exit-on-error", "--dbname", new.uri(), dump)
