-- pgbench's usual transaction as one statement, which stamps each row with the time in milliseconds.
\set aid random(1, 100000 * :scale)
\set tid random(1, 10 * :scale)
\set bid random(1, :scale)
\set delta random(-5000, 5000)
WITH
    account AS (UPDATE pgbench_accounts SET abalance = abalance + :delta, stamp = DEFAULT WHERE aid = :aid),
    teller AS (UPDATE pgbench_tellers SET tbalance = tbalance + :delta, stamp = DEFAULT WHERE tid = :tid),
    branch AS (UPDATE pgbench_branches SET bbalance = bbalance + :delta, stamp = DEFAULT WHERE bid = :bid)
INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (:tid, :bid, :aid, :delta, now());
