"""The soak's tables, and what pgbench and the DBA do to them."""

import contextlib
import itertools

import psycopg

TABLES = ["documents", "events", "people", "pgbench_accounts", "pgbench_tellers", "pgbench_history"]
TENANTS = "tenant_*.orders"

# `document_states` is not copied. It has every committed state of `documents`, in order.
_SET_UP = """
    ALTER TABLE pgbench_history REPLICA IDENTITY FULL;
    CREATE TABLE documents (id int PRIMARY KEY, n int, body text);
    ALTER TABLE documents ALTER body SET STORAGE EXTERNAL;
    INSERT INTO documents SELECT g, 0, repeat(g || ' ', 2000) FROM generate_series(1, 50) g;
    CREATE TABLE document_states (number bigserial, id int, n int, body text);
    INSERT INTO document_states (id, n, body) SELECT id, n, md5(body) FROM documents;

    CREATE TABLE events (part int, id bigserial, n int, PRIMARY KEY (part, id)) PARTITION BY LIST (part);
    CREATE TABLE parts (part int);

    CREATE TABLE people (id serial PRIMARY KEY, email text, visits int DEFAULT 0);
    INSERT INTO people (email) SELECT 'stays' FROM generate_series(1, 5);

    CREATE TABLE tenants (name text);
    CREATE FUNCTION order_something() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE format(
            'INSERT INTO %1$I.orders (id, n) VALUES (random() * 40, 0)
                 ON CONFLICT (id) DO UPDATE SET n = orders.n + 1;
             DELETE FROM %1$I.orders WHERE id = (SELECT (random() * 80)::int)',
            (SELECT name FROM tenants ORDER BY random() LIMIT 1));
    END $$;
"""
# A swap that is applied twice, or not at all, shows for good.
_SWAP = r"""
\set a random(1, 25)
\set b random(26, 50)
BEGIN;
LOCK documents IN EXCLUSIVE MODE;
UPDATE documents SET id = 0 WHERE id = :a;
UPDATE documents SET id = :a, n = n + 1 WHERE id = :b;
UPDATE documents SET id = :b WHERE id = 0;
INSERT INTO document_states (id, n, body) SELECT id, n, md5(body) FROM documents WHERE id IN (:a, :b);
COMMIT;
"""
# The update often moves its row to another partition.
_EVENT = """
BEGIN;
LOCK parts IN EXCLUSIVE MODE;
INSERT INTO events (part, n) SELECT part, 0 FROM parts ORDER BY random() LIMIT 1;
UPDATE events SET n = n + 1, part = (SELECT part FROM parts ORDER BY random() LIMIT 1)
WHERE id = (SELECT id FROM events ORDER BY random() LIMIT 1);
COMMIT;
"""
_VISIT = """
BEGIN;
LOCK tenants IN EXCLUSIVE MODE;
SELECT order_something();
UPDATE people SET visits = visits + 1 WHERE id = (SELECT id FROM people ORDER BY random() LIMIT 1);
COMMIT;
"""


class Workload:
    def __init__(self, rig, chance):
        self.rig, self.chance = rig, chance
        self._writers, self._numbers = contextlib.ExitStack(), itertools.count(1)
        rig.server.run("pgbench", "-i", "-q", rig.uris["source"])
        rig.sql(_SET_UP)
        self.tables = [*TABLES]
        self.add_table()
        for _ in range(3):
            self.add_partition()
            self.add_tenant()
            self._sign_up()

    def start(self):
        scripts = ["-b", "tpcb-like@5"]
        for name, text in {"swap": _SWAP, "event": _EVENT, "visit": _VISIT}.items():
            (file := self.rig.folder / f"{name}.sql").write_text(text)
            scripts += ["-f", file]
        self._writers.enter_context(
            self.rig.server.pgbench(self.rig.name, "-c", 2, "-R", 20, *scripts)
        )

    def stop(self):
        self._writers.close()

    def alter_column(self):
        try:
            self._ddl("ALTER TABLE documents DROP extra")
        except psycopg.errors.UndefinedColumn:
            self._ddl(f"ALTER TABLE documents ADD extra int DEFAULT {self.chance.randrange(99)}")

    def add_table(self):
        """The tables that were added earlier get a change too."""
        added = self.tables[len(TABLES) :]
        name = f"added_{len(added)}"
        self._ddl(f"""
            CREATE TABLE {name} (id int PRIMARY KEY, n int);
            INSERT INTO {name} SELECT g, 0 FROM generate_series(1, 10) g;
            {"".join(f"UPDATE {each} SET n = n + 1;" for each in added)}""")
        self.tables.append(name)

    def change_type(self):
        """This rewrites the table, which so needs a new base."""
        self._ddl("ALTER TABLE pgbench_tellers ALTER bid TYPE int USING bid + 1")

    def rewrite(self):
        self._ddl(f"VACUUM FULL {self.chance.choice(['documents', 'events', 'pgbench_tellers'])}")

    def add_partition(self):
        part = next(self._numbers)
        created = f"CREATE TABLE events_{part} PARTITION OF events FOR VALUES IN ({part})"
        attached = f"""
            CREATE TABLE events_{part} (LIKE events INCLUDING ALL);
            INSERT INTO events_{part} (part, n) SELECT {part}, 0 FROM generate_series(1, 100);
            ALTER TABLE events ATTACH PARTITION events_{part} FOR VALUES IN ({part})"""
        self._ddl(
            f"LOCK parts; {self.chance.choice([created, attached])}; INSERT INTO parts VALUES ({part})"
        )

    def remove_partition(self):
        """The last one is only emptied."""
        parts = [part for (part,) in self.rig.query("SELECT part FROM parts ORDER BY 1")]
        part = self.chance.choice(parts)
        gone = f"; DELETE FROM parts WHERE part = {part}"
        ways = [f"TRUNCATE events_{part}"]
        if len(parts) > 1:
            ways += [
                f"DROP TABLE events_{part}{gone}",
                f"ALTER TABLE events DETACH PARTITION events_{part}{gone}",
            ]
        self._ddl(f"LOCK parts; {self.chance.choice(ways)}")

    def add_tenant(self):
        """Each has its columns in an order and in types of its own."""
        name, kind = f"tenant_{next(self._numbers)}", self.chance.choice(["int", "bigint"])
        columns = self.chance.sample(["id int PRIMARY KEY", f"n {kind}", "note text"], 3)
        self._ddl(f"""
            LOCK tenants; CREATE SCHEMA {name}; CREATE TABLE {name}.orders ({", ".join(columns)});
            INSERT INTO {name}.orders (id, n, note) SELECT g, 0, '{name}' FROM generate_series(1, 9) g;
            INSERT INTO tenants VALUES ('{name}')""")

    def change_tenant(self):
        """The last one is never dropped."""
        names = [name for (name,) in self.rig.query("SELECT name FROM tenants ORDER BY 1")]
        name = self.chance.choice(names)
        ways = [
            f"TRUNCATE {name}.orders",
            f"ALTER TABLE {name}.orders ADD IF NOT EXISTS extra int DEFAULT 7",
            f"ALTER TABLE {name}.orders DROP IF EXISTS extra",
            f"ALTER TABLE {name}.orders ALTER n TYPE bigint USING n + 1",
        ]
        if len(names) > 1:
            ways += [f"DROP SCHEMA {name} CASCADE; DELETE FROM tenants WHERE name = '{name}'"] * 2
        self._ddl(f"LOCK tenants; {self.chance.choice(ways)}")

    def delete_person(self):
        """Return the key and the address of one who has been there for a while."""
        self._sign_up()
        oldest = "SELECT min(id) FROM people WHERE email <> 'stays'"
        return self.rig.query(f"DELETE FROM people WHERE id = ({oldest}) RETURNING id, email")[0]

    def _sign_up(self):
        self.rig.query("INSERT INTO people (email) VALUES (%s)", f"person-{next(self._numbers)}@")

    def _ddl(self, statements):
        """A snapshot takes its locks in an order of its own."""
        with contextlib.suppress(psycopg.errors.DeadlockDetected):
            return self.rig.query(statements)
        return self.rig.query(statements)
