"""The string formats. Each pattern matches only valid values, though not every rare spelling."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE, _CLOCK = rf"(?!0000)(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)", r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,20}})?([Zz]|[+-]{_CLOCK})"
_HOURS, _DAYS = r"T(#H(#M(#S)?)?|#M(#S)?|#S)", r"(#Y(#M(#D)?)?|#M(#D)?|#D)"
_HEX, _OCTET = "[0-9a-fA-F]", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP, _IPV4 = _HEX + "{1,4}", rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "|".join(
    [
        f"({_GROUP}:){{7}}({_GROUP}|:)|::(ffff:)?{_IPV4}",
        *((f"({_GROUP}:){{{n}}}" if n else ":") + f"((:{_GROUP}){{1,{7 - n}}}|:)" for n in range(7)),
    ]
)
_LABEL, _ATOM = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", r"[\w!#$%&'*+/=?^`{|}~-]+"
_PLAIN, _SCHEME = rf"([\w.~!$&'()*+,;=-]|%{_HEX}{{2}})", "[A-Za-z][A-Za-z0-9+.-]*:"
_STEP, _POINTER = f"({_PLAIN}|[:@])", "(/([^/~]|~[01])*)*"
_PATH, _QUERY = f"(/{_STEP}*)*", rf"(\?({_STEP}|[/?])*)?(#({_STEP}|[/?])*)?"
_HOST = rf"//(({_PLAIN}|:)*@)?({_PLAIN}*|\[({_IPV6})\])(:\d*)?{_PATH}"
_URI = f"{_SCHEME}({_HOST}|/?({_STEP}+{_PATH})?){_QUERY}"
_REFERENCE = f"{_URI}|({_HOST}|/({_STEP}+{_PATH})?|({_PLAIN}|@)+{_PATH})?{_QUERY}"
_PIECE = r"([^\\^$*+?()\[\]{}|]|\\[dDsSwW^$*+?.()\[\]{}|/\\]|\[\^?([\w .:/@]|a-[fz]|A-[FZ]|[01]-9|\\[dsw.])+-?\])"
_RUN = r"(%s([*+?]|\{\d{1,3},?\})?|[|^$])*"
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|#W)".replace("#", r"\d{1,9}"),
    **dict.fromkeys(("email", "idn-email"), rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+"),
    **dict.fromkeys(("hostname", "host-name", "idn-hostname"), rf"(?=.{{1,253}}$)(?!.*--){_LABEL}(\.{_LABEL})*"),
    "ipv4": _IPV4,
    "ip-address": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in "1345678"},
    "uri": _URI,
    "iri": _URI,
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "uri-template": rf"([\w!#$&(-/:;=?@\[\]~]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "regex": _RUN % rf"({_PIECE}|\((\?:)?{_RUN % _PIECE}\))",
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _PATTERNS.items()}
