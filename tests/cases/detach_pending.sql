-- DETACH CONCURRENTLY (14+) that timed out stays pending: the table no longer has the partition's rows.
CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (10);
CREATE TABLE t_2 PARTITION OF t FOR VALUES FROM (10) TO (20);
INSERT INTO t VALUES (1, 'a'), (11, 'b');
-- sync
BEGIN; LOCK t IN ACCESS SHARE MODE; PREPARE TRANSACTION 'reader';
SET lock_timeout = '1s';
\set ON_ERROR_STOP off
ALTER TABLE t DETACH PARTITION t_1 CONCURRENTLY;
\set ON_ERROR_STOP on
RESET lock_timeout; COMMIT PREPARED 'reader';
-- sync
UPDATE t_1 SET v = 'changed';
