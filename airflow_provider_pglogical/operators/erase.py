"""The operator that erases a person's rows."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.operators.step_operator import JobOperator

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline


class EraseOperator(JobOperator):
    """Erase some rows, with all their versions, from the log and from every sink.

    The source must no longer have them. Lake tables lose their time travel. Returns a receipt,
    which has counts and no values. See ``docs/erasure.md``.

    :param pipeline: The pipeline whose log and sinks have the rows.
    :param columns: Source tables, each with the column that has the values, such as
        ``{"customers": "id", "orders": "customer_id"}``.
    :param values: A list, or a function that takes the task's context and returns one. It is no
        template, since Airflow stores what it has rendered. With no values, the task is skipped.
    :param dry_run: Only say what would be erased.
    :param launcher: Hands each Spark job to a managed Spark, as in ``ReplicationTaskGroup``.
    """

    step = "erase"
    captures = True

    def __init__(
        self,
        *,
        columns: Mapping[str, str],
        values: Collection[object] | Callable[[Context], Iterable[object]],
        dry_run: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(
            isinstance(columns, Mapping) and columns,
            'columns must give a column for each table, such as {"customers": "id"}.',
        )
        require(
            callable(values) or (_is_list(values) and not any("{{" in str(v) for v in values)),
            "values must be a list, or a function of the task's context that returns one. It is "
            "neither a template nor another task's output, since Airflow would store the values.",
        )
        # `BaseOperator` has a method `dry_run`.
        self.columns, self._values, self._is_dry_run = dict(columns), values, dry_run

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        from airflow.sdk.exceptions import AirflowSkipException

        from airflow_provider_pglogical.steps.erase import erase
        from airflow_provider_pglogical.steps.erasure.receipt import text

        values = self._values(context) if callable(self._values) else self._values
        require(
            isinstance(values, Iterable) and not isinstance(values, str | bytes),
            f"The function for values returned a {type(values).__name__}. Have it return a list.",
        )
        if not (listed := list(values)):
            raise AirflowSkipException("There is no value to erase.")
        receipt = erase(bound, self.columns, listed, dry_run=self._is_dry_run)
        self.log.info("%s", text(receipt))
        return receipt


def _is_list(values: object) -> bool:
    return isinstance(values, list | tuple | set | frozenset | range)
