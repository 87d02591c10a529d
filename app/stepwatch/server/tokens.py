"""Tokens, and the session cookies that stand for them in a browser."""

import hashlib
import hmac
import time
from collections.abc import Mapping

COOKIE = "stepwatch_session"
SESSION_SECONDS = 30 * 86_400


def _same(given: str, expected: str) -> bool:
    """In constant time, whatever the lengths."""
    return hmac.compare_digest(
        *(hashlib.sha256(text.encode(errors="replace")).digest() for text in (given, expected))
    )


def role_of_token(tokens: Mapping[str, str], given: str) -> str | None:
    matches = [role for role, token in tokens.items() if _same(given, token)]
    return matches[0] if matches else None


def new_session(token: str) -> str:
    """Signed with the token and not holding it: any server process can check it, and a new token ends it."""
    return _signed(token, str(int(time.time()) + SESSION_SECONDS))


def role_of_session(tokens: Mapping[str, str], session: str) -> str | None:
    expires = session.partition(".")[0]
    if not (expires.isascii() and expires.isdigit() and len(expires) < 13 and int(expires) > time.time()):
        return None
    return role_of_token({role: _signed(token, expires) for role, token in tokens.items()}, session)


def _signed(token: str, expires: str) -> str:
    return f"{expires}.{hmac.new(token.encode(), f'session {expires}'.encode(), 'sha256').hexdigest()}"
