"""Finds secrets in a report's text.

A secret is recognized either as the value of an environment variable, or by a pattern such as
`password=...`.
"""

import re
from collections.abc import Iterator, Mapping

from genloop.bench.variables import is_secret_name, provider_variables

_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)["']?[ \t]*[=:][ \t]*""")
_VALUE = re.compile(r""""[^"\n]*"|'[^'\n]*'|[^\s;,&"']+""")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
_TOKEN = re.compile(r"(?<=\bBearer )\S+|\b(?:hf_|gh[opsu]_|github_pat_|sk-|AKIA)[\w-]{16,}")
# Values such as "production" or "12.4.131" also occur in harmless text, so they are not redacted.
_ORDINARY = re.compile(r"[A-Za-z]{1,15}|[\d.]+")
_SHORTEST_SECRET, _SHORTEST_VALUE = 4, 8


class SecretMasker:
    """Hides environment variables' values, API tokens and `password=...` values in text."""

    def __init__(self, environment: Mapping[str, str], public_values: frozenset[str]) -> None:
        """Collect the values in `environment` that must be hidden, except for `public_values`."""
        recorded = provider_variables(environment)
        own = {name: value for name, value in environment.items() if name not in recorded}
        values = {value for pair in own.items() for value in _private_values(*pair)} - public_values
        longest_first = sorted(values, key=len, reverse=True)
        self._values = re.compile("|".join([*map(_pattern_for, longest_first), _TOKEN.pattern]))

    def mask(self, text: str, replacement: str) -> str:
        text = self._values.sub(replacement, text)
        for start, end in reversed(list(_assigned_secret_spans(text))):
            text = text[:start] + replacement + text[end:]
        return text


def _private_values(name: str, value: str) -> Iterator[str]:
    """Yield the strings to redact for one environment variable.

    - Any password inside the value, as in "https://user:PASSWORD@host".
    - The whole value, if `name` suggests a secret, as `HF_TOKEN` does.
    - The whole value, if it has 8 or more characters and is not a plain word, number or path.

    Strings shorter than 4 characters are never yielded.
    """
    secrets = [value[start:end].strip("\"'") for start, end in _assigned_secret_spans(value)]
    secrets += _URL_PASSWORD.findall(value)
    is_path = "/" in value or "\\" in value  # `Redactor` handles paths separately.
    if is_secret_name(name):
        secrets.append(value)
    elif len(value) >= _SHORTEST_VALUE and not is_path and not _ORDINARY.fullmatch(value):
        yield value
    yield from (secret for secret in secrets if len(secret) >= _SHORTEST_SECRET)


def _pattern_for(value: str) -> str:
    """Return a regex that finds a secret value in text.

    A short value matches only as a whole word, so that unrelated text is not redacted.
    """
    return (
        re.escape(value) if len(value) >= _SHORTEST_VALUE else rf"(?<!\w){re.escape(value)}(?!\w)"
    )


def _assigned_secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of the value in each `password=...` or `"api_key": "..."`."""
    end = 0
    for name in _NAME.finditer(text):
        if name.start() < end or not is_secret_name(name[1]):
            continue
        if value := _VALUE.match(text, name.end()):
            end = value.end()
            yield value.span()
