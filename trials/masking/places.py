"""Finds the secrets that a text gives away by their place: in a URI, a DSN, a header or a command line.

Every pattern starts at a boundary and never backtracks over a long stretch, so the time is linear.
"""

import re
from collections.abc import Iterable, Iterator

from trials.masking.names import (
    KNOWN_KEY,
    MASK,
    MAX_VALUE_LENGTH,
    Secrecy,
    is_plain,
    looks_random,
    may_name_a_secret,
    secrecy,
)

Span = tuple[int, int]

_AFTER_SCHEME = re.compile(r"://((?:(?!://)\S)*+)")
_ENCODED_PASSWORD = re.compile(r"(?i)%3A%2F%2F(?:(?!%3A|%2F)[\w.%~-])*+%3A((?:(?!%40|%2F)[\w.%~+-])++)%40")
_USER = re.compile(r"(?!\[)[^:/?#]*+")
_PORT = re.compile(r":\d{1,5}(?:[/?#]|[,;'\"])")
_HOST_AND_MORE = re.compile(r"[^/?#.:]*+[.:][^/?#]*+[/?#]|[^?]*+\?[^=]*+=")
_NAMED = re.compile(
    r"""(?:(?<![\w.%-])|(?<=%[0-9A-Fa-f]{2}))(?P<dashes>-{0,2}+)(?P<name>[A-Za-z_][\w.-]*+)
    (?:(?P<equals>=(?!=))|(?P<encoded>%3[Dd])|(?P<quoted>\\?["']:\ ?)|(?P<colon>:\ )|(?P<spaced>\ =\ )|\ )""",
    re.VERBOSE,
)
_SCHEME_OF_A_HEADER = re.compile(r"(?i)(?:Bearer|Basic|Token) ")
_ENCLOSED = re.compile(r"""'((?:[^'\\\n]|\\.)*+)'|"((?:[^"\\\n]|\\.)*+)"|\{((?:[^}\n]|\}\})*+)\}""")
# A bare value goes on to the next option, since people leave & and ; in a password unescaped.
_BARE = re.compile(r"""(?:[^\s&;,'"]|[&;,](?![\w.-]{1,64}=|\s|$|(?<=;)[\w ]{1,64}=)|['"](?=\w))++""")
_WITH_SPACES = re.compile(r"[^;=\n'\"]++(?=;)")
_BARE_ENCODED = re.compile(r"""(?:(?!%3[Bb]|%26)[^\s&;'"])++""")
_SPACED_DSN = re.compile(r"\b(?:host|dbname|Server|Data Source) = ")
# These are the DSNs of Go's MySQL driver and of Oracle, and the webhooks of Slack and Discord.
_OTHER_FORMS = re.compile(
    r"(?<![\w.:/-])[\w.-]{1,64}+:(?!//)([^\s@]{1,256}+)@(?:tcp|unix)\("
    r"|jdbc:oracle:\w++:[\w$#]++/([^\s@]{1,256}+)@"
    r"|(?:hooks\.slack\.com/services/\w++/\w++|discord(?:app)?\.com/api/webhooks/\d++)/([\w-]++)"
)
_ORACLE_LOGIN = re.compile(r"[\w$#]++/([^\s@/]++)@[\w./-]++:\d")
_BEARER = re.compile(r"\bBearer ([\w+/=.~-]++)")


def secret_spans(text: str) -> list[Span]:
    spans = [each.span() for each in KNOWN_KEY.finditer(text)]
    spans += [each.span(1) for each in _ENCODED_PASSWORD.finditer(text)]
    spans += [each.span(each.lastindex or 0) for each in _OTHER_FORMS.finditer(text)]
    spans += [each.span(1) for each in _BEARER.finditer(text) if looks_random(each[1])]
    for uri in _AFTER_SCHEME.finditer(text):
        spans += _credentials(uri[1], uri.start(1), text[max(0, uri.start() - 8) : uri.start()])
    return [*spans, *_named_values(text)]


def uri_spans(uri: str) -> list[Span]:
    """Reads the text as one URI, which may lack its scheme or have a space in its password."""
    scheme, mark, rest = uri.partition("://")
    if mark:
        return [*_credentials(rest, len(scheme + mark), scheme), *secret_spans(uri)]
    if login := _ORACLE_LOGIN.match(uri):
        return [login.span(1), *secret_spans(uri)]
    is_address = "@" in uri.partition(":")[0]  # as git@host:path is
    return [*(() if is_address else _credentials(uri, 0, "")), *secret_spans(uri)]


def with_masks(text: str, spans: Iterable[Span]) -> str:
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _credentials(rest: str, offset: int, scheme: str) -> Iterator[Span]:
    """Finds the password after a URI's scheme, and a user's name that is a token."""
    user = _USER.match(rest)
    if not user or "@" not in rest:
        return
    end, takes_tokens = user.end(), scheme.lower().endswith(("http", "https", "redis", "rediss"))
    at = _end_of_password(rest, end) if rest.startswith(":", end) and not _PORT.match(rest, end) else -1
    if at > end + 1:
        yield offset + end + 1, offset + at
    name = user[0] if at >= 0 else user[0].rpartition("@")[0]
    # Azure's file systems have a container's name there.
    is_token = looks_random(name) and not scheme.lower().endswith(("abfs", "abfss", "wasb", "wasbs"))
    if name and (is_token or (takes_tokens and at <= end + 1)):
        yield offset, offset + len(name)


def _end_of_password(rest: str, start: int) -> int:
    """Returns the place of the @ before the host, or -1. People leave @, / and # in a password unescaped."""
    at = rest.find("@", start)
    while at >= 0 and (following := rest.find("@", at + 1)) >= 0:
        if rest[following - 1] == "/" or _HOST_AND_MORE.match(rest, at + 1, following):
            break
        at = following
    return at


def _named_values(text: str) -> Iterator[Span]:
    position, is_dsn = 0, bool(_SPACED_DSN.search(text))
    while named := _NAMED.search(text, position):
        position, name = named.end(), named["name"]
        is_assigned = named.lastgroup in ("equals", "encoded", "quoted") or (named["spaced"] and is_dsn)
        if not (is_assigned or named["colon"] or named["dashes"] == "--") or not may_name_a_secret(name):
            continue
        start, end = _value(text, named, position + MAX_VALUE_LENGTH)
        value, before = text[start:end], text[max(0, named.start() - 3) : named.start()]
        in_query = before.endswith(("?", "&", ";", "%3F", "%26"))
        if not (level := secrecy(name, value, in_query)):
            continue
        if named["colon"]:  # A message about a key has the same form as a header.
            is_secret = looks_random(value) or bool(_SCHEME_OF_A_HEADER.match(text, position))
        elif is_assigned:  # A line of code, as in `token=token`, stays readable.
            is_secret = level is Secrecy.CERTAIN or in_query or not is_plain(value)
        else:  # A usage message has the flag's name in place of its value.
            is_secret = not is_plain(value) and value != name.upper().replace("-", "_")
        if is_secret:
            start, position = _value(text, named, len(text))
            yield start, position


def _value(text: str, named: re.Match[str], limit: int) -> Span:
    start = named.end()
    if named["encoded"]:
        found = _BARE_ENCODED.match(text, start, limit)
        return found.span() if found else (start, start)
    if enclosed := _ENCLOSED.match(text, start, min(limit, start + 32 * MAX_VALUE_LENGTH)):
        is_mapping = enclosed[3] is not None and not named["equals"]
        return (start, start) if is_mapping else enclosed.span(enclosed.lastindex or 0)
    start += text.startswith(("'", '"'), start)  # The closing quote is cut off, or far away.
    if scheme := _SCHEME_OF_A_HEADER.match(text, start):
        start = scheme.end()
    is_odbc = text[named.start() - 1 : named.start()] == ";"
    found = (is_odbc and _WITH_SPACES.match(text, start, limit)) or _BARE.match(text, start, limit)
    return start, start + len(found[0].rstrip(")]}") if found else "")
