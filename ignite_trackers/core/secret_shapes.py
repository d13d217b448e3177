"""Where the secrets are in a text, by the shapes in which programs print them.

All output of a process may pass through here, so the time must be linear in any text. A pattern that can still fail
after a repeat either bounds that repeat, or can't begin again inside it.
"""

import re
from collections.abc import Callable, Iterator

from ignite_trackers.core.secret_names import CLUES, is_secret, kind_of

Span = tuple[int, int]

_COLOUR = r"\x1b\[[\d;]{0,20}m"
# A word also begins after a colour, and after a line break that a repr has spelled out.
_START = rf"(?:{_COLOUR}|\\[nrt]|(?<![\w-]))"
_QUOTE = r"""\\{0,3}["']"""
_BREAK = r"(?:\s|\\[nr]){0,80}"
_KEY_LINE = r"[\w+/=][\w+/=:,-]*"
_NEXT_ARGUMENT = r"""(?: |["'], ?["'])"""
_PREFIXED = (
    r"(?:hf|api_org|r8|npm)_[A-Za-z0-9]{30,}|(?:gh[pousr]|github_pat|wandb_v1|gsk|lsv2)_\w{30,}"
    r"|(?:glpat-|xox[abeprs]-|xapp-\d-|dckr_pat_|[sr]k_(?:live|test)_|ya29\.|hvs\.|GOCSPX-|AGE-SECRET-KEY-)[\w-]{20,}"
    r"|(?:sk|xai|nvapi|pplx|tskey)-(?=[\w-]{0,60}[A-Za-z0-9]{16})[\w-]{32,}|(?:AIza|pypi-AgE)[\w-]{30,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|dapi[0-9a-f]{32}|SG\.[\w-]{22}\.[\w-]{43}|(?:bot)?\d{8,10}:AA[\w-]{33}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
)
# In each, the group is the secret. A pattern is tried only on text that has its clue, which is much quicker to find.
_SHAPES = [
    (clue, re.compile(pattern))
    for clue, pattern in [
        ("", rf"{_START}({_PREFIXED})"),
        # Digits that end the host are a port.
        ("://", r"""://[^/\s:@]*:(?!\d+["',])([^\s/"]+|(?!\d+/)[^\s@"]{1,200})@"""),
        ("://", r"""https?://([^/\s:@"']{20,})(?::|:x-oauth-basic)?@"""),
        ("=", r"""(?i)[?&](?:key|sig|[\w-]*signature)=([^&\s#"']+)"""),
        ("hook", r"""(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks|\.com/webhookb2)/([^\s'"]+)"""),
        ("bearer ", r"\b[Bb]earer (?![a-z]{1,15}\b)([\w.~+/=-]{8,})"),
        (
            "private key",
            rf"BEGIN [A-Z ]{{0,20}}PRIVATE KEY[A-Z ]{{0,6}}-----{_BREAK}((?:{_BREAK}{_KEY_LINE})+)",
        ),
        ("curl", rf"""\bcurl\b.{{0,200}}?[ "'](?:-u|--user){_NEXT_ARGUMENT}["']?[\w.@-]{{0,80}}:(?!\$)([^\s"']+)"""),
        ("-p", rf"""\b(?:sshpass|login|mysql\w{{0,5}})\b.{{0,100}}?[ "']-p{_NEXT_ARGUMENT}?["']?(?![$-])([^\s"']+)"""),
        ("login", rf"\bwandb{_NEXT_ARGUMENT}login\b.{{1,30}}?\b([0-9a-f]{{40}})\b"),
        ("login", r"\blogin\s{1,20}\S{1,80}\s{1,20}password[ \t]+(\S+)"),  # A .netrc file.
    ]
]

_GAP = rf"(?:[ \t]|{_COLOUR}){{0,60}}"
_TYPE_FIELD = r"""(?:["']?[Tt]ype["']?[:=] ?["']?\w{1,20}["']?,?\s{0,60})?"""
_VALUE_FIELD = rf"(?:{_QUOTE})?(?:Parameter)?[Vv]alue(?:{_QUOTE})?{_GAP}[:=]{_GAP}"
# A name, and what leads from it to its value.
_NAME = re.compile(
    rf"(?:{_COLOUR}|\\[nrt]|(?<![\w.-]))(?P<name>(?:(?i:api|access|secret) )?[\w.-]{{1,80}})(?![\w.-])(?:"
    rf"(?:{_QUOTE})?,?\s{{0,60}}{_TYPE_FIELD}{_VALUE_FIELD}"  # {"name": "DB_PASSWORD", "value": ...}
    rf"|: (?:str|Optional|Final)[\w\[\]| ]{{0,20}} = "
    rf"|(?:{_QUOTE}\]?)?{_GAP}(?P<sign>=>|:=|=(?!=)|:(?!:|//)){_GAP}"
    r"| \.{3,200} "
    rf"|(?P<pair>{_QUOTE},\s{{0,60}}(?=b?{_QUOTE})| {{1,60}}[|│] {{1,60}})"
    r"|(?P<tag>>)(?=[^<\n]{1,200}</)"
    r"|(?P<space> {1,60}|\r?\n {0,60}- ))"
)
_VALUE_BEFORE_NAME = re.compile(
    r"""[Vv]alue["']?[:=] ?("[^"\n]{1,200}"|'[^'\n]{1,200}'),\s{0,60}["']?(?:[Nn]ame|[Kk]ey)["']?[:=] ?["']([\w.-]+)"""
)

# None of the patterns for a value can fail late, since one that isn't closed ends with its line.
_QUOTED = re.compile(
    r"""[bfru]{0,2}(?:(?P<escaped>\\{1,3}["'])|(?P<quote>"{3}|'{3}|["']))"""
    r"(?P<inner>(?:\w+|(?!(?P=escaped)|(?P=quote))(?:\\.|.))*)(?:(?P=escaped)|(?P=quote))?"
)
_LIST = re.compile(r"""[(\[]\s{0,60}b?["'][^)\]]*[)\]]?""")
_YAML_BLOCK = re.compile(r"[|>][+-]?\r?\n( +).*(?:\n\1.*)*|\r?\n( *- ).*(?:\n\2.*)*")
_IN_TAG = re.compile(r"[^<\n]+")
_SCHEME = re.compile(r"(?i)(?:basic|bearer|token|digest|negotiate|ntlm|api-?key|aws4-hmac-sha256) +")
_END = r"""\\[nr]|\\?["'](?:[\s,)\]}]|$)"""
_HEADER = re.compile(rf"""(?:="[^"\r\n]{{0,200}}"|(?!{_END})[^\r\n\x1b])+""")
# Punctuation belongs to a value, unless it closes something or leads to the next name.
_WORD = re.compile(rf"""(?:[\w=.+/:-]+|(?!{_END}|[,;)\]}}]{{1,9}}:?(?:[\s"']|$)|[&;,][\w.-]{{1,80}}=)[^\s\x1b])+""")
_WORDS = re.compile(rf"{_WORD.pattern}(?: (?![#|&-]|[\w./-]{{1,80}}[=:]){_WORD.pattern})*")
_LINE_START = re.compile(r"(?:^|\n)[ \t]*(?:- |export )?\Z")
_MOST_JUDGED = 100

_NO_SECRET = re.compile(
    r"[-+$]?(\d*\.\d+(e[-+]?\d+)?|\d+e-\d+|nan|NaN|inf)(ms|s|%|±.*)?|\d{1,3}%(\|.*)?"  # A measurement.
    r"|\*+|\.+|<.*>|%s|\$\{.*|\{([\"'].*|[A-Za-z_.]*(\}|\[.*))?|\$[A-Z_]+"  # A placeholder.
    r"|[,)]+(\s.*)?| [+%] .*"  # The code behind a string that ends with the name, as in `input("Password: ")`.
)
_CODE = re.compile(
    r"[A-Za-z_][A-Za-z_.]*(\(\)|[(\[]([\"'*]|[a-z_.]*[,=)\]]|\s|$|-?\d+[\],:)]))|\$\(|\([a-z_.]*[\s()]|\[\]"
    r"|(Optional|Union)\[|(tensor|array|np\.\w+)\(|\{[A-Za-z_.]*[}\[:]"
    r"|(self|os|args|opts?|cfg|conf|config|settings|env)\.[\w.]+(?![^\s,()\[])"
)
# A variable or a call, where the text around it is code.
_VARIABLE = re.compile(
    r"[a-z_.]{3,}[(\[]"
    r"|(?i:([a-z]*[_.])*(pw|pwd|password|secret|key|token|auth|credential|cookie)s?(_[a-z]+)*)(?![^\s,)}])"
)
_ENGLISH = re.compile(
    r"(?i)is|was|must|or|and|to|in|if|for|with|the|no|not|expected"
    r"|missing|required|invalid|option|argument|flag|str|bytes"
)
_SENTENCE = re.compile(r"[A-Z]?[a-z]+ [a-z]+\b")
# What a language model calls a token: a number, a word, or a piece of one.
_PIECE_OF_TEXT = re.compile(r"[\d,]{1,9}[a-z/%]{0,5}|[^A-Za-z0-9]{0,3}([A-Z]?[a-z_]{0,7}|[A-Z]{1,5})\W{0,3}|[(\[].*")
_LIST_OF_NAMES = re.compile(r"[a-z_ ]+|[A-Z_]+|([A-Z][a-z]+[ -]?)+")


def shaped_secrets(text: str) -> Iterator[Span]:
    """Those that need no name, such as the password in a URL or a token with a known prefix."""
    lowered = text.lower()
    for clue, shape in _SHAPES:
        if clue in lowered:
            yield from (found.span(1) for found in shape.finditer(text))


def named_secrets(text: str, chosen: Callable[[str], bool | None] | None) -> Iterator[Span]:
    """Those that follow their name. `chosen` gives the user's own choice for a name, if there is one."""
    if chosen is None and not any(map(text.lower().__contains__, CLUES)):
        return
    at = 0
    while found := _NAME.search(text, at):
        at = found.end("name")
        name = found["name"]
        choice = chosen(name) if chosen else None
        if not (kind_of(name) if choice is None else choice) or not _leads_to_a_value(found):
            continue
        # Only its beginning is judged. A long value that stays may hold more names, and would be read for each.
        value = _value_after(found, found.end() + _MOST_JUDGED)
        if value and (choice or _is_printed_secret(found, value)):
            value = _value_after(found, len(text)) or value
            at = value.end()
            yield value.span()
    for found in _VALUE_BEFORE_NAME.finditer(text):
        choice = chosen(found[2]) if chosen else None
        if is_secret(found[2], found[1][1:-1]) if choice is None else choice:
            yield found.span(1)


def is_list_of_names(first: str, second: str) -> bool:
    """Whether both are written in one style, and so are no name with its value."""
    return bool(_LIST_OF_NAMES.fullmatch(first + second))


def _leads_to_a_value(found: re.Match[str]) -> bool:
    """Only a flag has its value after a mere space, and only the first of a pair after a comma."""
    text = found.string
    before = text[max(found.start("name") - 3, 0) : found.start("name")]
    if found["name"].startswith("-") and (found["space"] or found["pair"]):
        return not text[found.end() : found.end() + 4].lstrip("\\\"'").startswith("-")
    if found["pair"] and "," in found["pair"]:
        return "(" in before or "[" in before
    return before != "://" and not found["space"] and (not found["tag"] or before.endswith("<"))


def _value_after(found: re.Match[str], limit: int) -> re.Match[str] | None:
    text = found.string
    at = found.end()
    for pattern in (_IN_TAG,) if found["tag"] else (_QUOTED, _LIST, _YAML_BLOCK):
        if value := pattern.match(text, at, limit):
            return value
    is_header = found["name"].lower().endswith(("authorization", "cookie"))
    if is_header and (scheme := _SCHEME.match(text, at, limit)):
        return _HEADER.match(text, scheme.end(), limit)
    if is_header and text.startswith(":", found.end("name")):
        return _HEADER.match(text, at, limit)
    # In YAML and in a dump of the environment, a password may have spaces without having quotes.
    has_line = kind_of(found["name"]) == "password" and found["sign"] and _starts_line(found)
    return (_WORDS if has_line else _WORD).match(text, at, limit)


def _starts_line(found: re.Match[str]) -> bool:
    start = found.start("name")
    return bool(_LINE_START.search(found.string, max(start - 40, 0), start))


def _is_printed_secret(found: re.Match[str], match: re.Match[str]) -> bool:
    """Unlike a setting's value, what follows a name in a text may be code, prose, a metric or a model's output."""
    name = found["name"]
    is_flag = name.startswith("-")
    value = match["inner"] if match.re is _QUOTED else match[0]
    if (
        not value
        or _NO_SECRET.fullmatch(value)
        or (match.re not in (_QUOTED, _LIST) and _is_code_or_prose(found, match))
    ):
        return False
    if not is_flag and found["pair"] and is_list_of_names(name, value):
        return False
    if value.isdigit() and found.string.endswith("/", 0, found.start("name")):  # A count, under a metric's key.
        return False
    is_parameter = is_flag or name.isupper() or found.string.endswith(("?", "&"), 0, found.start("name"))
    if kind_of(name) == "token" and not is_parameter and _PIECE_OF_TEXT.fullmatch(value):
        return False
    return is_secret(name, value.lstrip("[") if match.re is _LIST else value)


def _is_code_or_prose(found: re.Match[str], match: re.Match[str]) -> bool:
    text = found.string
    name = found["name"]
    word = match[0].partition(" ")[0]
    if _CODE.match(text, match.start(), match.end() + 1) or _ENGLISH.fullmatch(word) or _NO_SECRET.fullmatch(word):
        return True
    if word == name.lstrip("-").replace("-", "_").upper():  # As in a command's usage.
        return True
    if found["sign"] == ":":
        return match.re is _WORD and bool(_SENTENCE.match(text, match.start(), match.end() + 20))
    is_python = found[0].endswith(" = ") or ")" in word or text.startswith((",", ")"), match.end())
    return is_python and bool(_VARIABLE.match(word))
