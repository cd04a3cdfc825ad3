"""Lets the pages load on Airflow 3.1.0, which keeps its login in localStorage, where no frame's request finds it.

The refusal of the page copies that login to a cookie, for a minute, and asks again. Airflow checks it as it
checks any other. The cookie opens only the page's own files: its script sends the login itself for the data.
"""

import base64
import hashlib

from fastapi import Request
from fastapi.responses import HTMLResponse

_COOKIE = "trainer_login"
_SCRIPT = f"""
const token = localStorage.getItem("token");
const isSet = () => document.cookie.split("; ").includes(`{_COOKIE}=${{token}}`);
if (token && !isSet()) {{
  const secure = location.protocol === "https:" ? "; Secure" : "";
  document.cookie = `{_COOKIE}=${{token}}; Max-Age=60; SameSite=Strict${{secure}}`;
  if (isSet()) location.reload();
}}
"""
SCRIPT_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}"


def present_cookie(request: Request) -> None:
    if (token := request.cookies.get(_COOKIE)) and "authorization" not in request.headers:
        request.scope["headers"] = [*request.scope["headers"], (b"authorization", f"Bearer {token}".encode())]


def refusal() -> HTMLResponse:
    page = (
        f"<!doctype html><title>Training</title><script>{_SCRIPT}</script><p>Log in to Airflow to see this."
    )
    return HTMLResponse(page, 401)
