"""Put an error in a form that a job's result can carry, and tell whether a retry can mend it."""

import logging
import re
import traceback
from collections.abc import Mapping

from airflow_provider_pglogical.errors import PglogicalError, TransientError, raise_all
from airflow_provider_pglogical.plan.job_specs import Failure

logger = logging.getLogger(__name__)

_ABOUT_A_VALUE = re.compile(
    r"SQLSTATE: (2200[378]|22018|22P03|23\w{3})|\[(CAST_|MALFORMED_RECORD|DUPLICATED_MAP_KEY)"
    r"|(NumberFormat|DateTime|DateTimeParse|Arithmetic|InvariantViolation)Exception"
    r"|ArrowInvalid(?=: (Failed to parse|Could not convert|\w+ value|The string|Invalid value))"
    r"|ValueError(?=: (invalid literal|could not convert|Invalid isoformat))"
)


def failure(error: Exception) -> Failure:
    if isinstance(error, PglogicalError):
        return Failure(str(error), isinstance(error, TransientError))
    text = str(error).strip()
    # One of ours that was raised on an executor comes back inside Spark's traceback.
    if ours := re.findall(r"^airflow_provider_pglogical\.[\w.]+\.(\w+Error): (.+)", text, re.M):
        return Failure(ours[-1][1], transient=ours[-1][0] == TransientError.__name__)
    logger.error("Unexpected error:\n%s", "".join(traceback.format_exception(error))[:6000])
    message = f"{type(error).__name__}: {_without_traces(text)}"
    if lacking := re.search(r"ModuleNotFoundError: No module named '(\w+)", message):
        return Failure(
            f"The Python of a Spark node lacks the module {lacking[1]}. Install its package on the "
            "driver and on every executor, in the version that Airflow has."
        )
    refused, message = _is_refusal(error, message), _without_values(message)
    if refused:
        advice = "A retry will not help: mend what this names. The job's output has the details."
        return Failure(f"{message} {advice}")
    advice = "The job's output has the details. Check that Spark and the sink are well, and retry."
    return Failure(f"{message} {advice}", transient=True)


def raise_failures(failures: Mapping[str, Failure]) -> None:
    """Raise one error for these tables, if any. It is transient if any of theirs is."""
    raise_all(
        (f"{name}: {failure.message}" for name, failure in failures.items()),
        transient=any(failure.transient for failure in failures.values()),
    )


def _is_refusal(error: Exception, message: str) -> bool:
    """By names, since classic Spark and Connect wrap the JVM's errors in classes of their own."""
    classes = " ".join(kind.__name__ for kind in type(error).__mro__)
    refusal = (
        r"(Analysis|Parse|IllegalArgument|NumberFormat|UnsupportedOperation|Validation|Arithmetic"
        r"|DateTime|SparkUpgrade|InvariantViolation|UnsupportedTableFeature|InvalidProtocolVersion"
        r"|ClassNotFound)Exception|NoClassDefFoundError|NoSuchMethodError|Unsupported table change"
    )
    # These classes also report another writer's work, and a catalog that cannot be reached.
    passing = (
        r"(?i)concurrent(ly|\w*Exception| update)|conflicting (data |delete )?files|new deletes?\b"
        r"|missing (required |data )files|CommitFailed|CommitStateUnknown|_ALREADY_EXISTS\]"
        r"|(TABLE_OR_VIEW|PATH)_NOT_FOUND|timed out|TimeoutException|Connection (refused|reset)"
        r"|(Connect|Socket|UnknownHost|TTransport)Exception|SCHEMA_CHANGE_SINCE_ANALYSIS"
    )
    return bool(re.search(refusal, f"{classes} {message}")) and not re.search(passing, message)


def _without_values(message: str) -> str:
    """A failure goes to XCom and to the receipt, so an error about a value ends at its name."""
    if not (found := _ABOUT_A_VALUE.search(message)):
        return message
    condition = re.search(r"\[[A-Z][A-Z_.]+\]", message)
    name = condition[0] if condition else found[0]
    return f"{name}: a value was refused. The error is left out here, since it may quote a row."


def _without_traces(text: str) -> str:
    """All that the engine says, causes included, without stack frames and query plans."""
    noise = r"\s+(at |\.\.\. \d+ more|File \")|[\s:]*[+:]- |\s*$|JVM stacktrace:|Traceback \("
    lines = dict.fromkeys(line.strip() for line in text.splitlines() if not re.match(noise, line))
    whole = " ".join(line[:1000] for line in lines)
    return whole if len(whole) <= 3000 else f"{whole[:2000]} ... {whole[-1000:]}"
