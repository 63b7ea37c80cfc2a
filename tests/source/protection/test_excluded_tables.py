"""An entry in `exclude_tables` goes by the table that had its name."""


def test_a_table_that_is_excluded_and_renamed_between_two_captures_stays_out(make_rig):
    rig = make_rig(sinks=[])
    rig.start("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE pay (id int PRIMARY KEY)")
    rig.configure(exclude_tables=["pay"])
    rig.capture("ALTER TABLE pay RENAME TO wages; INSERT INTO wages VALUES (1)")
    assert rig.changes() == []
    assert "Put public.wages in exclude_tables" in rig.snapshot().failures["public.wages"].message
