"""Tells which parts of an option's text are secrets, and which texts may refer to a variable."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from recipe.config.options_tree import Place, words_of

_PASSWORDS = {"password", "passwd", "passphrase", "pwd", "pw", "apikey"}
_SETTINGS = {"file", "path", "dir", "url", "name", "column", "field", "header", "env", "var", "variable"}
_SETTINGS |= {"length", "limit", "count", "type", "mode", "prompt", "hint", "ttl", "timeout", "required"}
_SECRET = {"authorization", "auth", "cookie", "credential"}
_SECRET |= {"credentials", "pgpassword", "authtoken", "accesstoken"}
# These also name harmless things, as answer_key, eos_token and a guessing game's secret do.
_AMBIGUOUS = {"key", "token", "secret", "pass", "pat", "sig", "signature"}
_OF_ACCESS = {"api", "access", "auth", "secret", "private", "client", "bearer", "refresh", "session", "app"}
_OF_ACCESS |= {"license", "licence", "subscription", "service", "bot", "hf", "hub", "github", "db"}
_TABLES = {"env", "environ", "environment", "variables", "vars", "headers", "cookies", "auth", "credentials"}
_COMMANDS = {"args", "command", "cmd", "argv", "dsn", "connection", "conninfo", "header", "headers"}
_FOR_THE_MODEL = {"prompt", "prompts", "template", "instructions", "rubric", "strings", "tag"}
_USUAL_HEADERS = {"accept", "accept-encoding", "accept-language", "content-type", "user-agent"}
_PLACEHOLDERS = {"", "unused", "empty", "none", "null", "dummy", "test", "testing", "true", "false"}

_FILE = re.compile(r"(~|\.{0,2})/[\w./ -]*\.\w+")
_PATH = re.compile(r"(~|\.{0,2})/|\w[\w+.-]*://")
_ISSUED = re.compile(
    r"(?:sk-|sk_|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza)(?=.*[A-Z\d])[\w-]{16,}"
)
_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s]+)@|(?:http|ws)s?://([^/\s:@]+)@")
_URL_PATH = re.compile(r"(?:http|ws)s?://[^/\s]+(/[^\s?#]*)")
_NAME = r"(?<![\w-])(?=(?:(-[\w-]+) +|([\w-]+)(?:=|[\"']?: *))"
_ASSIGNMENT = re.compile(_NAME + r"[\"']?(?:(?i:bearer|basic|token) +)?((?:\$\{\w+\}|[^\s&;,\"'}])+))")


class Span(NamedTuple):
    start: int
    end: int
    is_certain: bool  # or it only looks like a key, and may be a setting


def is_secret_name(name: str, of_a_program: bool = True) -> bool:
    """A program's variables, headers and flags seldom use the ambiguous words for anything else."""
    words = [word.rstrip("0123456789") for word in words_of(name) if not word.isdigit()] or [""]
    *before, last = words
    is_named = any(
        one in _OF_ACCESS and two.removesuffix("s") in _AMBIGUOUS for one, two in itertools.pairwise(words)
    )
    # What follows may say which one it is, as in DB_PASSWORD_PROD, or that it is a setting.
    if (is_named or _PASSWORDS & {*words}) and last not in _SETTINGS and name != "PWD":
        return True
    return last in _SECRET or (last in _AMBIGUOUS and of_a_program) or [*before, last] == ["token"]


def holds_a_secret(place: Place) -> bool:
    """By the name of the option, or of the flag before it."""
    follows_flag = isinstance(place.after, str) and re.fullmatch(r"--?[\w-]+", place.after)
    return is_secret_name(
        place.after if follows_flag else place.keys[-1], bool(follows_flag) or _in_table(place)
    )


def is_private(place: Place, name: str, value: str) -> bool:
    """Of a variable's value. In a server's `env` or headers, anything but a path or a word may be a key."""
    may_be = _in_table(place) and not _PATH.match(value) and not value.isalpha()
    return may_be or holds_a_secret(place) or is_secret_name(name) or looks_like_a_key(value)


def is_only_a_word(place: Place, text: str) -> bool:
    """A header such as `X-Tools: issues` is not stored, but the word may stand in any episode."""
    is_plain = text.isalpha() and not (holds_a_secret(place) or looks_like_a_key(text))
    return is_plain and _is_a_servers_header(place)


def is_prose(place: Place, text: str) -> bool:
    """Text for a model or a person, in which `${HOME}` and "password: x" mean themselves."""
    if holds_a_secret(place) or _in_table(place):
        return False
    words = set(words_of(place.keys[-1]))
    if words & _FOR_THE_MODEL or "chat_template_kwargs" in place.path:
        return True
    return len(text.split()) > 1 and not words & _COMMANDS and not _PATH.match(text) and text[0] != "$"


def secrets_in(place: Place, text: str) -> list[Span]:
    """From left to right, and none within another."""
    spans: list[Span] = []
    if not is_prose(place, text) and place.keys[-1] != "class_path":
        for span in sorted(_candidates(place, text), key=lambda span: (span.start, -span.end)):
            part = text[span.start : span.end]
            is_harmless = (
                part.lower() in _PLACEHOLDERS or re.search(r"\$\{\w+\}", part) or _FILE.fullmatch(part)
            )
            if not is_harmless and span.start >= (spans[-1].end if spans else 0):
                spans.append(span)
    return spans


def looks_like_a_key(text: str) -> bool:
    """Unlike words and numbers, such as a model's name or a region."""
    if _PATH.match(text):
        return False
    stretches = [re.findall(r"\d+|\D+", one) for one in re.findall("[A-Za-z0-9]+", text)]
    is_random = any(len(runs) >= 4 or len("".join(runs)) >= (12 if runs[1:] else 20) for runs in stretches)
    return is_random or (len(text) >= 12 and bool({"sk", "key", "secret", "token"} & {*words_of(text)}))


def _candidates(place: Place, text: str) -> Iterator[Span]:
    if (holds_a_secret(place) and not text.startswith("--")) or _ISSUED.fullmatch(text):
        yield Span(0, len(text), True)
        return
    inner = [Span(*found.span(found.lastindex or 0), True) for found in _IN_URL.finditer(text)]
    named = (found for found in _ASSIGNMENT.finditer(text) if is_secret_name(found[1] or found[2]))
    inner += [Span(*found.span(3), True) for found in named if found[3][:2] not in ("--", "//")]
    yield from inner
    for url in _URL_PATH.finditer(text):
        for part in re.finditer(r"(?<=/)(?=[^/]*\d)(?=[^/]*[A-Za-z])[\w=-]{20,}(?=/|$)", url[1]):
            yield Span(url.start(1) + part.start(), url.start(1) + part.end(), False)
    last = words_of(place.keys[-1])[-1]
    may_be_one = _in_table(place) or (last in _AMBIGUOUS and re.search(r"\d", text) and "<" not in text)
    looks_so = (last == "secret" and not text.isalpha()) or (
        may_be_one and not inner and looks_like_a_key(text)
    )
    if looks_so or _is_a_servers_header(place):
        yield Span(0, len(text), False)


def _is_a_servers_header(place: Place) -> bool:
    return place.keys[-3:-1] == ["tools", "headers"] and place.keys[-1].lower() not in _USUAL_HEADERS


def _in_table(place: Place) -> bool:
    """As a server's `env` is, and `data.env` is not."""
    return words_of(place.keys[-2])[-1] in _TABLES and place.keys[-3] not in ("data", "")
