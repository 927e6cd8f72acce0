"""Keeps credentials out of stored settings and of messages.

Settings are stored by allow-list: a value of an open table (`options`, `spark`) is withheld unless
its key is listed here and the value has that key's shape.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

_NUMBER = r"-?\d{1,19}(\.\d+)?"
_SIZE = r"\d{1,12}(\.\d+)? ?([kmgtp]i?)?b?"
_IDENTIFIER = r"""[\w$."`\[\]-]{1,200}"""
_TIMESTAMP = r"\d[\d:.+TZ -]{0,34}"
_TIME_ZONE = r"[a-z_/]{1,40}([+-]?[\d:]{1,5})?|[+-][\d:]{1,5}"
_CLASS_NAMES = r"[a-z]\w*(\.[\w$]+)+(,[a-z]\w*(\.[\w$]+)+)*"
_MAVEN_COORDINATES = r"([\w.-]+:[\w.-]+:[\w.-]+,?)+"
# For each open table, a pattern of keys and the pattern of their values. Both ignore case.
_ALLOWED_VALUES = {
    "options": {
        "dbtable|table|partitionColumn|user": _IDENTIFIER,
        "driver": _CLASS_NAMES,
        "numPartitions|fetchsize|queryTimeout|samplingRatio|versionAsOf|snapshot-id": _NUMBER,
        "lowerBound|upperBound": f"{_NUMBER}|{_TIMESTAMP}",
        r"timestampAsOf|as-of-timestamp|as\.of\.instant|modified(Before|After)": _TIMESTAMP,
        "timeZone": _TIME_ZONE,
        "(date|timestamp|timestampNTZ)Format": r"[yMdHmsSaXZET'\[\]:./ -]{1,40}",
        "mode|(datetime|int96)RebaseMode": (
            "permissive|dropmalformed|failfast|exception|corrected|legacy"
        ),
        "encoding|charset": r"(utf|iso|windows|cp|us-ascii)[\d-]{0,8}(le|be)?",
    },
    "spark": {
        r"spark\.master": r"local(-cluster)?(\[[\d*, ]+\])?|yarn|(spark|k8s)://(https://)?[\w.-]+:\d+",
        r"spark\.(driver|executor)\.(memory|memoryOverhead|pyspark\.memory|maxResultSize)": _SIZE,
        r"spark\.sql\.(files\.maxPartitionBytes|autoBroadcastJoinThreshold)": f"-1|{_SIZE}",
        r"spark\.((driver|executor)\.cores|executor\.instances|cores\.max|task\.cpus)": _NUMBER,
        r"spark\.(default\.parallelism|sql\.shuffle\.partitions|memory\.fraction)": _NUMBER,
        r"spark\.(dynamicAllocation\.(min|max|initial)Executors|cfspark\.\w+Blocks)": _NUMBER,
        r"spark\.sql\.session\.timeZone": _TIME_ZONE,
        r"spark\.(serializer|sql\.extensions|sql\.catalog\.\w+)": _CLASS_NAMES,
        r"spark\.sql\.(catalogImplementation|catalog\.\w+\.type)": "hive|hadoop|rest|in-memory",
        r"spark\.jars\.packages": _MAVEN_COORDINATES,
    },
}
# The keys whose values are URLs or paths.
_LOCATION_KEYS = {
    "options": "url|path|basePath",
    "spark": (
        r"spark\.(remote|jars|(driver|executor)\.extraClassPath|local\.dir|cfspark\.scratch"
        r"|sql\.warehouse\.dir|sql\.catalog\.\w+\.(warehouse|uri))"
    ),
}
_PATH_SETTINGS = re.compile(r"\w+\.path|rules\.(blocked_pairs|users)")

_SCHEME = r"[a-z][a-z0-9+.-]+:"
_HOST = r"(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?"
_URL = re.compile(
    rf"(?P<scheme>(?:{_SCHEME})+//)(?P<login>[^/?#;]*@)?(?P<host>(?:{_HOST}(?:,{_HOST})*)?)"
    r"(?P<path>/[^?#;]*)?(?P<parameters>[?#;].*)?",
    re.IGNORECASE | re.DOTALL,
)
_JDBC_WITHOUT_AUTHORITY = re.compile(
    r"jdbc:(?:derby:|sqlite:|duckdb:|h2:|hsqldb:|oracle:\w+:@)[\w:./-]*+(?=[;?]|$)", re.IGNORECASE
)
# In these schemes, the text before "@" is a container's name.
_AZURE_AUTHORITY = re.compile(r"(abfs|wasb)s?://[a-z0-9-]+@", re.IGNORECASE)
_URL_IN_TEXT = re.compile(rf"\b(?:jdbc:|{_SCHEME}//)\S*[^\s.,:)'\"]", re.IGNORECASE)
_SECRET_NAME = re.compile(r"pass|pwd|secret|token|credential|auth|sig|sas|key", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    r"""((?:password|pwd|secret|token)=)(?:\{[^}]*\}|"[^"]*"|'[^']*'|\S+)""", re.IGNORECASE
)
# A shorter value, such as "2", also occurs in messages by chance.
_MIN_SECRET_LENGTH = 4


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `settings` that is safe to store. `HIDDEN` replaces whatever is withheld.

    >>> redact_settings({"options": {"url": "jdbc:mysql://ann:pw@db/shop", "password": "pw"}})
    {'options': {'url': 'jdbc:mysql://***@db/shop', 'password': '***'}}
    """

    def redact_tree(value: Any, keys: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping):
            return {key: redact_tree(child, (*keys, str(key))) for key, child in value.items()}
        return _redact_value(value, keys)

    return dict(redact_tree(settings, ()))


def redact_location(location: str) -> str:
    """The scheme, host, port and path of a URL. A local path is returned unchanged.

    >>> redact_location("jdbc:postgresql://h:5432/db?user=a&password=p@ss1")
    'jdbc:postgresql://h:5432/db?***'
    """
    is_jdbc = location.lower().startswith("jdbc:")
    if not is_jdbc and "://" not in location:
        return location
    if prefix := _JDBC_WITHOUT_AUTHORITY.match(location):
        return prefix[0] + _redact_parameters(location[prefix.end() :])
    url = _URL.fullmatch(location)
    if url is None or _has_ambiguous_login(url):
        scheme = re.match(rf"jdbc:\w+:|{_SCHEME}//|", location, re.IGNORECASE)
        return (scheme[0] if scheme else "") + HIDDEN
    login, path, parameters = (url[name] or "" for name in ("login", "path", "parameters"))
    if login and not _AZURE_AUTHORITY.fullmatch(url["scheme"] + login):
        login = f"{HIDDEN}@"
    if not is_jdbc and re.fullmatch(r"\?[\w?*./{},\[\]-]*", parameters) and _is_hadoop(url):
        path, parameters = path + parameters, ""  # The glob character, and not a query.
    # Some JDBC drivers take properties in the path, and a list of URLs has further logins there.
    if end := re.search(r"[^\w./-]" if is_jdbc else r",[\w+.-]+://|&\w+=", path):
        path, parameters = path[: end.start()], path[end.start() :]
    return url["scheme"] + login + url["host"] + path + _redact_parameters(parameters)


def _is_hadoop(url: re.Match[str]) -> bool:
    return bool(re.fullmatch(r"(hdfs|viewfs|s3[an]?|gs|abfss?|wasbs?|file)://", url["scheme"]))


def is_withheld(value: object) -> bool:
    """Whether `redact_settings` removed all or part of a stored `value`."""
    return isinstance(value, str) and HIDDEN in value


def redact_secrets(text: str, settings: Mapping[str, Any] | None = None) -> str:
    """`text`, such as a Spark error, without URL credentials or withheld values of `settings`."""
    replacements = dict(_find_secrets(settings or {}, ()))
    for secret in sorted(replacements, key=len, reverse=True):
        pattern = re.escape(secret)
        if len(secret) < 2 * _MIN_SECRET_LENGTH:
            pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
        text = replacements[secret].join(re.split(pattern, text))
    text = _URL_IN_TEXT.sub(lambda url: redact_location(url[0]), text)
    return _SECRET_IN_TEXT.sub(rf"\1{HIDDEN}", text)


def _redact_parameters(parameters: str) -> str:
    return parameters and parameters[0] + HIDDEN


def _has_ambiguous_login(url: re.Match[str]) -> bool:
    """Whether an "@" after the host could end a password that contains "/", "?", "#" or ";"."""
    if "@" in (url["path"] or ""):
        return bool(url["login"]) or ":" in url["host"]
    before_at, at, _ = (url["parameters"] or "").partition("@")
    return bool(at) and (bool(url["login"]) or "=" not in before_at)


def _redact_value(value: Any, keys: tuple[str, ...]) -> Any:
    # `input.events` and `models` also have free keys, one of which could be named "options".
    table_index = 1 if keys[0] in ("input", "items", "users") else 0
    table, key = keys[table_index : table_index + 1], ".".join(keys[table_index + 1 :])
    if table not in (("options",), ("spark",)) or not key:
        is_path = isinstance(value, str) and _PATH_SETTINGS.fullmatch(".".join(keys))
        if is_path or (keys == ("path",) and value):
            return redact_location(value)
        return redact_secrets(value) if keys[-1] == "table" and isinstance(value, str) else value
    text = str(value)
    if text.lower() in ("true", "false"):
        return value
    if re.fullmatch(_LOCATION_KEYS[table[0]], key, re.IGNORECASE):
        is_location = re.fullmatch(r"(?is)jdbc:.*|.*://.*|(file:)?[\w/.,*~ -]+", text)
        return redact_location(text) if is_location else HIDDEN
    is_allowed = any(
        re.fullmatch(key_pattern, key, re.IGNORECASE) and re.fullmatch(shape, text, re.IGNORECASE)
        for key_pattern, shape in _ALLOWED_VALUES[table[0]].items()
    )
    return value if is_allowed else HIDDEN


def _find_secrets(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each withheld value, and each part that a message may quote alone, with its replacement."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _find_secrets(child, (*keys, str(key)))
        return
    stored = _redact_value(value, keys)
    if stored == value:
        return
    text = str(value)
    parts = [
        *re.findall(r"(\w+)=\{?([^;&}]+)", text.removeprefix(stored.partition(HIDDEN)[0])),
        *re.findall(r'"(\w+)"\s*:\s*"([^"]+)"', text),
        *(("token", part) for part in re.findall(r"(?i)\b(?:bearer|basic) +(\S+)", text)),
        *(("password", part) for part in re.findall(r"//[^/:@]*:([^?;]+)@", text)),
        *(("password", part) for part in re.findall(r"^jdbc:oracle:\w+:\w+/(.+)@", text)),
    ]
    for name, part in parts:
        if _is_distinctive(name, part):
            yield from ((variant, HIDDEN) for variant in (part, unquote(part)))
    if _is_distinctive(keys[-1], text):
        yield text, stored


def _is_distinctive(name: str, value: str) -> bool:
    """Whether to remove `value`, the value of the parameter `name`, wherever a message has it."""
    if value.strip().lower() in ("", "true", "false"):
        return False
    return len(value) >= _MIN_SECRET_LENGTH or _SECRET_NAME.search(name) is not None
