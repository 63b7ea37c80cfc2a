-- A default that is not volatile is worked out once for each partition, and stored there.
CREATE SEQUENCE numbers;
CREATE FUNCTION next_number() RETURNS bigint STABLE LANGUAGE plpgsql AS $$BEGIN RETURN nextval('partition_defaults.numbers'); END$$;
CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (10);
CREATE TABLE t_2 PARTITION OF t FOR VALUES FROM (10) TO (20);
INSERT INTO t VALUES (1), (11);
-- sync
INSERT INTO t VALUES (2), (12);
ALTER TABLE t ADD n bigint DEFAULT next_number();
-- sync
ALTER TABLE t ADD null_in_one bigint DEFAULT nullif(next_number() % 2, 0);
-- sync
ALTER TABLE t DETACH PARTITION t_2;
ALTER TABLE t ADD own text DEFAULT 'table';
ALTER TABLE t_2 ADD own text DEFAULT 'partition';
ALTER TABLE t ATTACH PARTITION t_2 FOR VALUES FROM (10) TO (20);
