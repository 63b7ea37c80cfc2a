"""The manual's samples run, its links lead somewhere, and the reference leaves nothing out."""

import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

import airflow_provider_pglogical as public
from airflow_provider_pglogical.cli.definition import commands
from airflow_provider_pglogical.operators.users_launcher import UsersLauncher
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.spark.launchers.dependencies import write_code

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def run_samples(page):
    """Each may use the names of those before it."""
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(sample, names)
    return names


@pytest.mark.parametrize("name", PAGES)
def test_samples_and_links(name):
    page = PAGES[name]
    run_samples(page)
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", public.__all__)
def test_a_public_docstring_has_every_argument(name):
    """Inherited arguments count, unless they are Airflow's."""
    item = getattr(public, name)
    functions = [item]
    if inspect.isclass(item):
        ours = (base for base in item.__mro__ if base.__module__.startswith(public.__name__))
        functions = [base.__init__ for base in ours if "__init__" in vars(base)]
    arguments = {key for each in functions for key in inspect.signature(each).parameters}
    described = dict(re.findall(r":param (\w+): (.*?)(?=:param|\Z)", item.__doc__, re.S))
    assert described.keys() == arguments - {"self", "kwargs"}
    templated = {key for key, text in described.items() if "(templated)" in text}
    assert templated == set(getattr(item, "template_fields", ()))


def test_the_reference_has_every_public_name_argument_and_flag():
    page = PAGES["reference.md"].read_text()
    wanted = {}
    for name in public.__all__:
        item = getattr(public, name)
        has_own = inspect.isfunction(item) or "__init__" in vars(item)
        function = item if inspect.isfunction(item) else item.__init__
        wanted[name] = set(inspect.signature(function).parameters) if has_own else set()
    for command in commands()[0].subcommands:
        wanted[command.name] = {flag for each in command.args[1:] for flag in each.flags}
    # What all tasks or all commands take is said once, above their table.
    shared = {"pipeline", "-v", "--verbose"}
    assert all(f"`{word}`" in page for word in shared)
    for name, words in wanted.items():
        assert ({name} | words) - shared - {"self", "kwargs"} - entry(page, name) == set(), name


def entry(page, name):
    """The words in code font in a name's own section, in its own row, or in a call of it."""
    places = rf"^## `{name}`$(?s:.*?)(?=^## )|^\| `{name}` \|.*|`{name}\([^`]*\)`"
    text = "\n".join(re.findall(places, page, re.M) or re.findall(f"`{name}`", page))
    return set(re.findall(r"[\w-]+", " ".join(re.findall("`([^`]*)`", text))))


def test_what_replaces_other_products_settings_is_in_the_manual():
    rows = re.findall(r"^\|.*\|(.*)\|$", PAGES["migrating.md"].read_text(), re.M)
    ours = set(re.findall(r"[A-Za-z_]+", " ".join(re.findall("`([^`]*)`", " ".join(rows)))))
    manual = " ".join(page.read_text() for name, page in PAGES.items() if name != "migrating.md")
    assert {"slot_name", "_cdc_valid_to"} <= ours
    assert ours - set(re.findall(r"\w+", manual)) == {"BETWEEN"}


def test_the_sample_for_a_managed_spark_hands_over_the_job(monkeypatch, tmp_path):
    emr, context = mock.Mock(), {"run_id": "r"}
    monkeypatch.setitem(sys.modules, "airflow.providers.amazon.aws.operators.emr", emr)
    names = run_samples(PAGES["deployment.md"])
    sink = public.IcebergSink(warehouse="s3://lake", catalog={"type": "glue"})
    UsersLauncher(names["on_emr"], names["pipeline"], context).launch(
        "/log/job.json", Secrets(), sink
    )
    arguments = emr.EmrServerlessStartJobOperator.call_args.kwargs
    assert arguments["job_driver"]["sparkSubmit"]["entryPointArguments"] == ["/log/job.json"]
    assert "iceberg-spark-runtime-3.5" in str(arguments["configuration_overrides"])
    assert all(f"/{file.name}'" in str(arguments) for file in write_code(tmp_path))
