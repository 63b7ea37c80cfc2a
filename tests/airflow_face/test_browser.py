"""The Replication tab in Chromium, on one real Airflow. Each test has a DAG of its own.

Screenshots stay in pytest's temporary folder. `healthy-1280-light.png` is the README's.
"""

import contextlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from airflow_provider_pglogical.sinks.lake.locking import locked
from airflow_provider_pglogical.steps import inspect
from airflow_provider_pglogical.ui import page as pages
from dev import standalone, tools
from dev.postgres import Server
from dev.process import wait_for
from tests.support import status_page as made_up
from tests.support.airflow import write_file
from tests.support.rig import Rig

pytestmark = pytest.mark.slow
ROOT = standalone.DAGS.parent
ORDERS = "INSERT INTO orders (customer_id, amount) SELECT 1, 9 FROM generate_series(1, {})"
GROUP = """
    with DAG("{}_cdc", schedule={!r}, start_date=datetime.datetime(2020, 1, 1)):
        ReplicationTaskGroup(pipeline=pipeline)
"""
OTHERS = """
    trigger = BacklogTrigger(pipeline=pipeline, poke_interval=2)
    for name in ("one", "other"):
        with DAG(name, schedule=Asset(name, watchers=[AssetWatcher(name, trigger)])):
            task(lambda: None, task_id="nothing")()
"""
NO_ROOM = """
    from dataclasses import replace
    from airflow_provider_pglogical.errors import TransientError

    lake = IcebergSink(warehouse=f"file://{pipeline.sinks[0].warehouse}")  # as if on every node
    pipeline = replace(pipeline, log_uri=f"file://{pipeline.log_uri}", sinks=[lake])

    def full_cluster(job):
        raise TransientError("The cluster has no room for the job.")

    with DAG("busy_cdc", default_args={"retries": 1, "retry_delay": timedelta(hours=1)}):
        ReplicationTaskGroup(pipeline=pipeline, launcher=full_cluster)
"""
ALERT = """
    with DAG("refused_alert", default_args={"timeout": 0, "soft_fail": True, "pipeline": pipeline}):
        SlotLagSensor(task_id="late", age=timedelta(minutes=30), mode="reschedule")
        SlotHealthSensor(task_id="unhealthy", deferrable=True)
"""
REPORT = """
    with DAG("damaged_report"):
        VerifyOperator(task_id="verify", pipeline=pipeline, tables=["orders"])
"""
# The words that the layout has cut in two, and whether the page is wider than its window.
MISFITS = """() => {
    const cut = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode())
        for (const word of walker.currentNode.data.matchAll(/[\\w/]+/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].map((box) => box.top));
            if (lines.size > 1) cut.push(word[0]);
        }
    return document.documentElement.scrollWidth > innerWidth ? [...cut, "(the page)"] : cut;
}"""


@dataclass
class Site:
    airflow: standalone.Standalone
    rigs: dict[str, Rig]
    browser: object
    pictures: object

    def run(self, dag, until, **conf):
        self.airflow.unpause(dag)
        run = self.airflow.api("POST", f"/dags/{dag}/dagRuns", logical_date=None, conf=conf)
        path = f"/dags/{dag}/dagRuns/{run['dag_run_id']}"
        self.wait(path, until)
        return path

    def wait(self, path, state):
        wait_for(
            lambda: self.airflow.api("GET", path)["state"] == state, f"{path}: {state}", 240, 1
        )

    @contextlib.contextmanager
    def open(self, path, user="admin"):
        """The system's theme is light throughout."""
        url, requested = self.airflow.url, []
        with self.browser.new_context(viewport={"width": 1280, "height": 900}) as context:
            context.set_default_timeout(60_000)
            context.add_cookies(
                [{"name": "_token", "value": self.airflow.log_in(user), "url": url}]
            )
            context.on("request", lambda request: requested.append(request.url))
            page = context.new_page()
            page.goto(url + path)
            yield page
        assert [each for each in requested if not each.removeprefix("blob:").startswith(url)] == []

    def tab(self, dag, user="admin"):
        return self.open(f"/dags/{dag}/plugin/pglogical", user)

    def see(self, page, name, verdict, *phrases):
        """Check the tab in both themes and at both widths, and keep a picture of each."""
        frame = page.frame_locator("iframe")
        expect(frame.locator("h1")).to_have_text(verdict, timeout=60_000)
        for phrase in phrases:
            expect(frame.locator("main")).to_contain_text(phrase)
        for width, theme in [(1280, "light"), (1280, "dark"), (390, "dark"), (390, "light")]:
            page.set_viewport_size({"width": width, "height": 900})
            _choose_theme(page, theme)
            expect(frame.locator("html")).to_have_css("color-scheme", theme)
            frame.locator("h1").scroll_into_view_if_needed()  # Airflow's own layout is wider
            page.screenshot(
                path=self.pictures / f"{name}-{width}-{theme}.png", animations="disabled"
            )
            assert frame.locator("html").evaluate(MISFITS) == []
        page.set_viewport_size({"width": 1280, "height": 900})
        return frame


def _choose_theme(page, theme):
    """As when the user chooses it in another of the browser's tabs."""
    page.evaluate(
        "theme => dispatchEvent(new StorageEvent('storage', {key: 'theme', newValue: theme}))",
        theme,
    )


@pytest.fixture(scope="module")
def browser():
    with made_up.browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def site(server, spark, browser, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    env = standalone.environment(home, home / "dags") | {
        "PYTHONPATH": str(ROOT),
        "AIRFLOW__CORE__XCOM_BACKEND": "tests.support.xcom_backend.Opaque",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,outsider:op,onlooker:viewer",
    }
    env["PATH"] = f"{_with_our_auth_manager(home, env['PATH'])}:{env['PATH']}"
    with contextlib.ExitStack() as stack:
        fragile, rigs = stack.enter_context(Server(tools.pglogical_bin())), {}
        tight = stack.enter_context(Server(tools.pglogical_bin(), max_slot_wal_keep_size="128MB"))
        for name, source, options, dags in [
            ("shop", server, {}, GROUP.format("shop", "*/5 * * * *")),
            ("stuck", server, {"max_age": timedelta(minutes=1)}, GROUP.format("stuck", None)),
            ("typo", server, {}, GROUP.format("typo", None)),
            ("lost", fragile, {}, GROUP.format("lost", None)),
            ("down", fragile, {}, GROUP.format("down", None)),
            ("risky", tight, {}, GROUP.format("risky", None)),
            ("busy", server, {}, NO_ROOM),
            ("partly", server, {}, GROUP.format("partly", None)),
            ("refused", server, {}, GROUP.format("refused", None) + ALERT),
            ("damaged", server, {}, GROUP.format("damaged", None) + REPORT),
            ("watched", server, {"sinks": ()}, OTHERS),
        ]:
            rig = Rig(source, tmp_path_factory.mktemp(name), lambda: spark, name=name, **options)
            rigs[name] = stack.enter_context(contextlib.closing(rig))
            rig.uris[name] = env[f"AIRFLOW_CONN_{name.upper()}"] = rig.uris["source"]
            rig.configure(conn_id=name)
            rig.sync((ROOT / "dev/shop.sql").read_text())
            write_file(rig, home / "dags", dags)
        server.query("CREATE ROLE locked_out NOLOGIN")
        env["AIRFLOW_CONN_REFUSED"] = server.uri(rigs["refused"].name, "locked_out")
        rigs["stuck"].sql(ORDERS.format(1))  # to age while Airflow starts
        airflow = stack.enter_context(standalone.Standalone(os.environ | env, server))
        yield Site(airflow, rigs, browser, tmp_path_factory.mktemp("pictures", numbered=False))
    assert not (home / "backend-has-read").exists()


def _with_our_auth_manager(home, path):
    """`airflow standalone` sets the simple one, in the environment of the commands that it runs."""
    wrapper = home / "auth/airflow"
    wrapper.parent.mkdir()
    wrapper.write_text(
        "#!/bin/sh\nexport AIRFLOW__CORE__AUTH_MANAGER=tests.support.auth_manager.RightsByDag\n"
        f'exec {shlex.quote(shutil.which("airflow", path=path))} "$@"\n'
    )
    wrapper.chmod(0o755)
    return wrapper.parent


def test_a_busy_pipeline_is_fresh(site):
    rig = site.rigs["shop"]
    site.airflow.unpause("shop_cdc")
    for number in range(12):
        rig.capture(ORDERS.format(200 + number * 617 % 500) + "; SELECT pg_sleep(1)")
    rig.apply()
    rig.sql(ORDERS.format(310))  # after the run's tick, so it is captured, and not applied
    runs = "/dags/shop_cdc/dagRuns?state=success"
    wait_for(lambda: site.airflow.api("GET", runs)["dag_runs"], "the scheduled run", 240, 1)
    with site.tab("shop_cdc") as page:
        frame = site.see(page, "healthy", "Fresh", "The oldest data is", "2\xa0fresh")
        expect(frame.locator(".problem")).to_have_count(0)


def test_a_user_without_the_rights_sees_none_of_it(site):
    site.airflow.unpause("typo_cdc")
    assert site.airflow.client.get("/pglogical/dags/shop_cdc").status_code == 401
    with site.tab("shop_cdc", "onlooker") as page:
        site.see(page, "no-xcom", "You may not see this DAG's replication")
    with site.tab("shop_cdc", "outsider") as page:
        page.wait_for_load_state("networkidle")
        page.screenshot(path=site.pictures / "outsider.png")
        assert not any("public.orders" in frame.inner_text("body") for frame in page.frames)
        assert page.goto(f"{site.airflow.url}/pglogical/dags/typo_cdc").status == 200
        assert page.goto(f"{site.airflow.url}/pglogical/dags/shop_cdc").status == 403
        expect(page.locator("h1")).to_have_text("You may not see this DAG's replication")


def test_a_failed_task_leads_to_its_cause_and_its_log(site):
    run = site.run("typo_cdc", "failed", tables=["oders"])
    links = site.airflow.api("GET", f"{run}/taskInstances/typo.slot/links")["extra_links"]
    with site.open(links["Replication status"]) as page:
        cause = "tables names public.oders"
        frame = site.see(page, "failed", "Failing", "Task typo.slot has failed", cause)
        frame.get_by_role("link", name="Log of typo.slot").click()
        page.wait_for_url("**/tasks/typo.slot")
        expect(page.get_by_text(cause).first).to_be_attached(timeout=60_000)
        page.screenshot(path=site.pictures / "log.png")

        page.get_by_role("button", name="Trigger").first.click()
        page.get_by_role("menuitem").first.click()
        page.get_by_role("dialog").get_by_role("button", name="Replication").click()
        expect(page.get_by_text("Costly:")).to_be_visible(timeout=60_000)
        page.screenshot(path=site.pictures / "form.png", animations="disabled")
        form = page.get_by_role("dialog").inner_text()
        fields = ["Write again", "repair starts", "Where it ends", "only these tables", "Costly:"]
        assert sorted(fields, key=form.index) == fields


def test_a_stuck_apply_is_stalled_and_a_pause_is_told(site):
    rig, airflow = site.rigs["stuck"], site.airflow
    (change,) = inspect.in_slot(rig.bound)
    late = datetime.fromisoformat(change["commit_time"]) + rig.pipeline.max_age
    wait_for(lambda: datetime.now(UTC) > late, "the change to age", 70, 1)
    with locked(rig.pipeline.sinks[0].warehouse, "public.orders"):
        apply = site.run("stuck_cdc", "running") + "/taskInstances/stuck.apply_iceberg"
        site.wait(apply, "running")
        with site.tab("stuck_cdc") as page:
            told = ["do not reach iceberg", "public.orders is late", "Log of stuck.apply_iceberg"]
            site.see(page, "stalled", "Stalled", *told)
            airflow.api("PATCH", "/dags/stuck_cdc", is_paused=True)
            site.see(page, "paused", "Paused", "Unpause the DAG")  # the page refreshes itself
        airflow.api("PATCH", apply, new_state="failed")


def test_a_lost_slot_is_stopped(site):
    rig = site.rigs["lost"]
    rig.sql("ALTER SYSTEM SET max_slot_wal_keep_size = 0; SELECT pg_reload_conf()")

    def lost():
        rig.sql(ORDERS.format(1) + "; SELECT pg_switch_wal(); CHECKPOINT")
        query = "SELECT wal_status FROM pg_replication_slots WHERE slot_name = 'lost'"
        return rig.value(query) == "lost"

    wait_for(lost, "the server to give the slot up")
    site.run("lost_cdc", "failed")
    with site.tab("lost_cdc") as page:
        told = ["The replication slot is lost", "resnapshot set to *", "Log of lost.slot"]
        frame = site.see(page, "lost", "Stopped", *told)
        expect(frame.locator(".problem")).to_have_count(1)
        expect(frame.locator(".state")).to_have_text(["stopped", "stopped"])
        expect(frame.locator("main")).not_to_contain_text(re.compile("`|FILE"))


def test_a_slot_with_little_headroom_is_at_risk(site):
    rig = site.rigs["risky"]

    def tight():
        rig.sql(ORDERS.format(1) + "; SELECT pg_switch_wal()")
        return rig.value("SELECT safe_wal_size < 48e6 FROM pg_replication_slots")

    with rig.connect(autocommit=False) as writer:
        writer.execute(ORDERS.format(1))  # so that no capture frees the WAL
        wait_for(tight, "the slot to use up its headroom")
        rig.sync()
        site.run("risky_cdc", "success")
    with site.tab("risky_cdc") as page:
        site.see(page, "at-risk", "At risk", "close to being lost", "Raise max_slot_wal_keep_size")


def test_a_task_that_will_be_tried_again_is_retrying(site):
    site.rigs["busy"].sql(ORDERS.format(1))
    apply = site.run("busy_cdc", "running") + "/taskInstances/busy.apply_iceberg"
    site.wait(apply, "up_for_retry")
    with site.tab("busy_cdc") as page:
        told = ["The cluster has no room", "Airflow will try again", "Log of busy.apply_iceberg"]
        frame = site.see(page, "retrying", "Retrying", *told)
        # This DAG spells the warehouse otherwise, so no receipt speaks for its tables.
        expect(frame.locator(".problem")).to_contain_text(["has no room", "yet to be loaded"])
        expect(frame.locator(".problem")).to_have_count(2)


def test_a_table_without_a_key_stops_alone(site):
    site.rigs["partly"].sql("CREATE TABLE notes (body text)")
    site.run("partly_cdc", "failed")
    with site.tab("partly_cdc") as page:
        told = ["public.notes has stopped", "1\xa0stopped", "2\xa0fresh"]
        site.see(page, "partly-stopped", "Partly stopped", *told)


def test_a_refused_login_is_an_alert_whose_tab_leads_to_the_cause(site):
    alert = site.run("refused_alert", "success")
    for sensor in ("late", "unhealthy"):
        assert site.airflow.api("GET", f"{alert}/taskInstances/{sensor}")["state"] == "success"
    site.run("refused_cdc", "failed")
    with site.tab("refused_alert") as page:
        frame = site.see(page, "alert", "Replicated elsewhere", "uses the pipeline refused")
        frame.get_by_role("link", name="refused_cdc").click()
        page.wait_for_url("**/dags/refused_cdc/plugin/pglogical")
        told = ["not permitted to log in", "correct the Airflow connection", "2\xa0stopped"]
        site.see(page, "refused", "Stopped", *told)


def test_a_damaged_sink_is_found_and_repaired_through_the_form(site):
    rig, airflow = site.rigs["damaged"], site.airflow
    rig.tamper("UPDATE orders SET amount = 0 WHERE id = 2")
    site.run("damaged_report", "failed")
    with site.tab("damaged_report") as page:
        told = ["1 differing", "Values differ in amount", "The log is right"]
        site.see(page, "damaged", "Failing", *told)

    airflow.unpause("damaged_cdc")
    with site.tab("damaged_cdc") as page:
        page.get_by_role("button", name="Trigger").first.click()
        form = page.get_by_role("dialog")
        form.get_by_role("button", name="Replication").click()
        form.locator("label:has(> input[name=element_repair])").click()
        expect(form.locator("input[name=element_repair]")).to_be_checked()
        page.screenshot(path=site.pictures / "repair-form.png", animations="disabled")
        form.get_by_test_id("trigger-dag-submit").click()
        runs = "/dags/damaged_cdc/dagRuns?state=success"
        wait_for(lambda: airflow.api("GET", runs)["dag_runs"], "the repair", 240, 1)
    rig.assert_equal()
    with site.tab("damaged_cdc") as page:
        site.see(page, "repaired", "Fresh")


def test_a_source_that_is_down_is_stopped(site):
    server = site.rigs["down"].server
    server.stop()
    try:
        site.run("down_cdc", "failed")
    finally:
        server.start()
    with site.tab("down_cdc") as page:
        told = ["The source cannot be reached", "Connection refused", "Log of down.slot"]
        site.see(page, "down", "Stopped", *told, "public.orders")


def test_two_assets_share_a_trigger_in_dags_that_replicate_nothing(site):
    airflow = site.airflow

    def watched():
        return sum(bool(asset["watchers"]) for asset in airflow.api("GET", "/assets")["assets"])

    def runs():
        return [airflow.api("GET", f"/dags/{dag}/dagRuns")["total_entries"] for dag in dags]

    for dag in (dags := ("one", "other")):
        airflow.unpause(dag)
    wait_for(lambda: watched() == 2, "both watchers", 120, 1)
    site.rigs["watched"].sql(ORDERS.format(1))
    wait_for(lambda: all(runs()), "a run of each", 120, 1)
    with site.tab("one") as page:
        site.see(page, "nothing", "This DAG replicates nothing")
        assert page.request.get(f"{airflow.url}/ui/dependencies").status == 200  # the asset graph
    assert runs() == [1, 1]


def test_five_hundred_tables_can_be_searched_across_a_refresh(browser):
    tables = [made_up.table(f"public.table_{number}") for number in range(499)]
    html = pages.render(made_up.facts(*tables, made_up.table(age=27)), made_up.NOW, "nonce")
    with browser.new_context() as context:
        page = context.new_page()
        page.clock.install()
        page.route("**", lambda route: route.fulfill(content_type="text/html", body=html))
        page.goto("http://127.0.0.1/made-up")  # every request is answered above
        rows = page.locator(".tables tbody tr:visible")
        expect(rows).to_have_count(10)
        expect(rows.first).to_contain_text("public.orders")
        page.get_by_label("Show all 500").check()
        expect(rows).to_have_count(500)
        page.get_by_role("searchbox").fill("TABLE_49 fresh")
        expect(rows).to_have_count(10)

        html = html.replace("table_498", "renamed")
        page.clock.run_for(30_000)
        expect(rows).to_have_count(9)
        expect(page.get_by_role("searchbox")).to_be_focused()

        page.route("**", lambda route: route.abort())
        page.clock.run_for(30_000)
        expect(page.get_by_role("alert")).to_contain_text("out of date")
