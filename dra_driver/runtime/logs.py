"""Log formats, and a way to log a lasting problem once."""

import json
import logging
import re
import time

# Control characters, line separators, marks that reorder text, and halves of UTF-16 pairs.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
MAX_MESSAGE = 1024


def printable(text: str) -> str:
    """Strips control characters, with which text from outside could drive a terminal."""
    return _CONTROL.sub("", text)


def one_line(text: str) -> str:
    """Makes a message that may quote a tenant fit for an Event, a condition or a gRPC reply."""
    line = printable(re.sub(r"\s*\n\s*", " ", text[: 2 * MAX_MESSAGE]))
    return line.encode()[:MAX_MESSAGE].decode(errors="ignore")


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = printable(record.getMessage().replace("\n", " "))
        line = f"{_timestamp(record)} {record.levelname:<7} {_component(record)}: {message}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "component": _component(record),
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _timestamp(record: logging.LogRecord) -> str:
    seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
    return f"{seconds}.{int(record.msecs):03d}Z"


def _component(record: logging.LogRecord) -> str:
    """Returns the module's path below its top package, such as ledger.store."""
    parts = record.name.split(".")
    return ".".join(parts[2:]) if parts[0] == "dra_driver" and parts[2:] else parts[-1]


def configure(level: str, style: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if style == "json" else _TextFormatter())
    # Libraries stay at WARNING: their debug output holds request headers.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # It warns of each surplus connection.
    logging.getLogger("dra_driver").setLevel(level.upper())


class LastError:
    """LastError holds a problem that may last, and logs it when it changes, not at each retry."""

    def __init__(self, log: logging.Logger, recovery: str = "", *, initially: str = "") -> None:
        self.problem = initially
        self._log = log
        self._recovery = recovery
        self._logged = False
        self._since = time.monotonic()

    def lasting(self, seconds: float) -> str:
        """Returns the problem if there has been one for that long, and otherwise ""."""
        return self.problem if time.monotonic() - self._since >= seconds else ""

    def set(self, problem: str, *, traceback: bool = False) -> None:
        """An empty `problem` clears the last one."""
        if not problem:
            self.clear()
            return
        if not self.problem:
            self._since = time.monotonic()
        if problem != self.problem or not self._logged:
            self._log.warning("%s", problem, exc_info=traceback)
        self.problem, self._logged = problem, True

    def clear(self) -> None:
        if self._logged and self._recovery:
            self._log.info("%s", self._recovery)
        self.problem, self._logged = "", False
