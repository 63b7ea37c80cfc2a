"""The commands and their arguments. Every `airflow` command imports this, so it stays light."""

from airflow.cli.cli_config import ActionCommand, Arg, GroupCommand, lazy_load_command


def _flag(name: str, text: str) -> Arg:
    return Arg((name,), action="store_true", help=text)


def _repeated(name: str, metavar: str, text: str, *, required: bool = False) -> Arg:
    text += "; may be repeated"
    return Arg((name,), action="append", metavar=metavar, required=required, help=text)


_FILE = Arg(
    ("file",), metavar="FILE", help="A Python file with a Pipeline; FILE:variable picks one"
)
_VERBOSE = Arg(("-v", "--verbose"), action="store_true", help="Show Spark's output, and tracebacks")
_TABLE = _repeated("--table", "NAME", "Only this table")
_SINK = Arg(("--sink",), metavar="NAME", help="Only this sink")
_EDGE = "An LSN, or a time such as '2026-01-31 12:00' (UTC unless it has an offset)"

_COMMANDS = {
    "sync": (
        "Run all steps once, up to now",
        [_flag("--continuous", "Go on, each commit interval, until Ctrl-C or SIGTERM")],
    ),
    "check": ("List every problem with its fix; changes nothing", []),
    "status": (
        "Show how old each table's data is, and what is wrong",
        [
            _flag("--json", "Print JSON"),
            Arg(
                ("--max-age",),
                metavar="AGE",
                help="Exit with 1 if anything is stopped, or older than this: 90s, 15m, 2h, 1d",
            ),
        ],
    ),
    "inspect": (
        "Print changes from the log, or from the slot without consuming them",
        [
            Arg(("--start",), help=f"{_EDGE}; by default the oldest kept"),
            Arg(("--end",), help=f"{_EDGE}; by default the log's head"),
            _TABLE,
            _flag("--slot", "Print what waits in the slot instead"),
            _flag("--json", "Print JSON lines"),
            _flag("--plugin-json", "Print what waits in the slot in pglogical's own JSON format"),
        ],
    ),
    "verify": ("Compare sinks with the source at one LSN", [_TABLE, _SINK]),
    "repair": (
        "Write sinks' rows again from the log; the source is not read",
        [
            _TABLE,
            _SINK,
            Arg(("--start",), help=f"{_EDGE}. Only rows changed since; by default whole tables"),
        ],
    ),
    "resnapshot": ("Take new bases and load them; after a gap, start a new epoch", [_TABLE]),
    "erase": (
        "Erase rows that the source has deleted, with all their versions, from the log and sinks",
        [
            _repeated("--table", "NAME", "A source table, or a pattern", required=True),
            _repeated("--column", "NAME", "Of all tables, or of each in turn", required=True),
            _repeated("--value", "VALUE", "Erase the rows that have had this in that column"),
            _repeated("--values-from", "PATH", "A file with a value on each line; - for stdin"),
            _flag("--yes", "Erase; without this, only show what would go"),
        ],
    ),
    "drop": (
        "Delete the slot, the publication and the log; sink tables stay",
        [_flag("--yes", "Delete; without this, only list")],
    ),
}


def _action(name: str, text: str, arguments: list[Arg]) -> ActionCommand:
    function = lazy_load_command(f"airflow_provider_pglogical.cli.commands.{name}")
    return ActionCommand(name, text, function, arguments)


def commands() -> list[GroupCommand]:
    actions = [
        _action(name, text, [_FILE, *arguments, _VERBOSE])
        for name, (text, arguments) in _COMMANDS.items()
    ]
    folder = Arg(("folder",), metavar="FOLDER", help="Where to write them; made if it is missing")
    actions.append(
        _action("package", "Write the script and the archive that a managed Spark needs", [folder])
    )
    return [GroupCommand("pglogical", "Run and look into replication pipelines", actions)]
