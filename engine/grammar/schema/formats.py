"""The string formats that can be enforced. Each pattern matches only valid values, though not every rare spelling."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"

_COUNT = r"\d{1,4}"
_HOURS = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_SHORTENED = "|".join(
    (f"({_GROUP}:){{{before}}}" if before else ":") + (f"((:{_GROUP}){{1,{7 - before}}}|:)" if before < 7 else ":")
    for before in range(8)
)

_WORD = "[A-Za-z0-9]+"
_DOMAIN = rf"({_WORD}(-{_WORD})*\.)+[A-Za-z]{{2,12}}"
_URI_CHARACTER = r"([A-Za-z0-9._~!$&'()*+,;=:@-]|%[0-9A-Fa-f]{2})"
_QUERY = rf"(\?({_URI_CHARACTER}|[/?])*)?(#({_URI_CHARACTER}|[/?])*)?"
_PATH = rf"(/{_URI_CHARACTER}*)*"
_URI = rf"[a-z][a-z0-9]{{1,9}}://({_DOMAIN}|localhost)(:[1-9]\d{{0,3}})?{_PATH}{_QUERY}"
_HEX = "[0-9a-fA-F]"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_DOMAIN}",
    "hostname": r"[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?(\.[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?){0,3}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"({_GROUP}:){{7}}{_GROUP}|{_SHORTENED}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in "1345678"},
    "uri": _URI,
    "uri-reference": rf"{_URI}|(/{_URI_CHARACTER}+)*/?{_QUERY}",
    "json-pointer": "(/([^/~]|~[01])*)*",
}

# Counting up to a large maxLength would take too many states. These forms stay within a length by themselves.
_SHORT_DOMAIN = r"([a-z0-9]{1,20}\.){1,3}[a-z]{2,6}"
SHORT_FORMATS = {
    "email": (100, rf"[A-Za-z0-9_+-]{{1,14}}(\.?[A-Za-z0-9_+-]{{1,14}})?@{_SHORT_DOMAIN}"),
    "uri": (200, rf"https?://{_SHORT_DOMAIN}(/[A-Za-z0-9._~/?=&+-]{{0,120}})?"),
}

# These tell a reader how to show or store a value, and say nothing about which values are valid.
HINTS = frozenset({"binary", "password", "path", "float", "double"})
INTEGER_BITS = {"int32": 32, "int64": 64}
