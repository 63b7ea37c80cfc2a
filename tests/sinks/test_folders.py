"""No table is made or maintained in a folder that holds another's files."""

from dataclasses import replace

import pytest

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.sinks.lake import folders
from tests.support.spark import Pickling


@pytest.mark.parametrize(
    ("own", "file"),
    [
        (folders.ICEBERG, "_delta_log/0.json"),
        (folders.ICEBERG, "s/t/metadata/v1.metadata.json"),
        (folders.DELTA, "metadata/v1.metadata.json"),
        (folders.DELTA, "s/t/_delta_log/0.json"),
        (folders.DELTA, "cdc/log.json"),
    ],
)
def test_what_counts_as_anothers(tmp_path, own, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    with pytest.raises(PglogicalError, match="a folder of its own"):
        folders.require_own(f"file:{tmp_path}", own)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["iceberg", "iceberg-sql", "delta"])
def test_creation_and_maintenance_are_refused(make_rig, kind):
    rig = make_rig(sinks=[kind])
    (sink,) = rig.pipeline.sinks

    def plant(warehouse):
        (rig.folder / warehouse / "public/t/cdc").mkdir(parents=True)
        (rig.folder / warehouse / "public/t/cdc/log.json").touch()

    plant("delta" if kind == "delta" else "lake")
    with pytest.raises(PglogicalError, match="holds a pipeline's log"):
        rig.sync("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    rig.configure(tables=[Table("t", rename_to="public.u")])
    rig.sync()
    rig.assert_equal(there=("public", "u"))

    sink = replace(sink, warehouse=str(rig.folder / "other"))
    rig.configure(tables=["t"], sinks=[sink])
    rig.sync()
    writer = access_to(sink, rig.log.store.uri, Secrets()).open_writer(Pickling(rig.spark), rig.log)
    before = writer.watermark("public.t")
    writer.compact("public.t")
    assert writer.watermark("public.t") == before
    plant("other")
    with pytest.raises(PglogicalError, match="holds a pipeline's log"):
        writer.compact("public.t")
