"""Splits a URL into the part that may be shown, and the secrets that only requests may carry."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote

from batch_rl.errors import UserError

# `urlsplit` would end the host at a password's first /, ? or #, and users paste those unescaped. So what follows a
# colon is taken for a password up to the next @, unless it is a port.
_URL = re.compile(
    r"""\s*(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://
    (?:(?P<login>[^/?#:@\[]*:(?!\d+[/?])[^@/?#]*[/?#][^@]*(?:@[^/?#]*)?|[^/?#]*)@)?
    (?P<place>[^?]*)(?:\?(?P<query>[^#]*))?""",
    re.VERBOSE,
)
_MISTYPED = re.compile(r"[^/]*:(/|.*@)|[^/.][^/]*/.*\?.*=")  # As me:pw@host, https:/host or host/x?sig=1.
_URL_IN_TEXT = re.compile(r"""[A-Za-z][A-Za-z0-9+.-]{1,20}://?(?:\S*@)?[^\s'"]*""")
_SECRET_SETTING = re.compile(r"((?:key|secret|token|password)=)\S+", re.IGNORECASE)
_QUERY = re.compile(r"""\?[^\s'"]*=[^\s'"]*""")
_HIDDEN = "***"


@dataclass(frozen=True)
class Address:
    scheme: str
    place: str  # The host or bucket, and the path.
    login: str = field(default="", repr=False)  # USER:PASSWORD, or a token. It is as typed, with any escapes.
    query: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.place}"

    @property
    def user(self) -> str:
        return unquote(self.login.partition(":")[0])

    @property
    def password(self) -> str:
        return unquote(self.login.partition(":")[2])


def parse_address(text: str) -> Address | None:
    """Returns a URL's parts, or None for a folder's path."""
    if not (match := _URL.match(text)):
        return None
    scheme, place = match["scheme"].lower(), match["place"].strip()
    if scheme in ("http", "https"):
        place = place.partition("#")[0]
    return Address(scheme, place.rstrip("/"), match["login"] or "", (match["query"] or "").strip())


def refuse_mistyped_url(text: str) -> None:
    """Raises for what is more like a URL than a path. A folder of that name would show its secrets to everyone."""
    if _MISTYPED.match(text):
        raise UserError(
            "The address is neither a URL such as https://host/folder, nor a folder that exists. It is not shown, "
            "since it may hold a password. Begin a URL with its scheme, or a folder with ./"
        )


def without_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Hides `secrets` in a message, and the log-in and query of any URL in it, such as a redirect's target."""
    text = _URL_IN_TEXT.sub(lambda url: shown_url(url[0]), text)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", _HIDDEN, text)
    return _SECRET_SETTING.sub(rf"\1{_HIDDEN}", _QUERY.sub("", text))


def shown_url(url: str) -> str:
    """Returns a URL without its log-in and query. It may have lost its second slash, as in a `Path`."""
    return str(parse_address(re.sub(":/+", "://", url, count=1) if ":///" not in url else url) or url)
