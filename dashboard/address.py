"""Builds and parses URLs. Every page lies directly below one root, to which a proxy may add any prefix."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from flask import Response, g, has_app_context, redirect, request

Params = dict[str, str]
Wsgi = Callable[[dict[str, Any], Any], Iterable[bytes]]
_NON_PAGE_PREFIXES = ("/assets/", "/download/", "/_dash-", "/_favicon")


def parse(search: str | None) -> Params:
    return dict(parse_qsl((search or "").removeprefix("?"), keep_blank_values=True))


def visit(pathname: str) -> str:
    """Stores the root as the browser sees it, for this request's links, and returns the page's path below it."""
    root, _, page = pathname.rpartition("/")
    g.root = root if re.fullmatch(r"(/[^/\\]+)*", root) else ""
    return f"/{page}"


def url(path: str, /, **params: Any) -> str:
    query = urlencode({key: value for key, value in params.items() if value is not None})
    root: str = g.get("root", "") if has_app_context() else ""
    return f"{root}{path}?{query}" if query else root + path


def to_measurement(row: Mapping[str, Any]) -> str:
    """Returns the row's URL. With the row's key, it still works after the run is read again and the id changes."""
    return url("/measurement", id=row["id"], **({"run": row["run"], "row": row["key"]} if row.get("key") else {}))


def relative(index: str) -> str:
    """Returns Dash's index page with relative URLs, so that it works under any prefix."""
    index = re.sub(r'(src|href)="/(?=assets/|_dash-)', r'\1="./', index)
    return re.sub(r'("requests_pathname_prefix":\s*)"[^"]*"', r'\1"./"', index)


def reject_nested_paths() -> Any:
    """Redirects or rejects nested paths, from which the index page's relative URLs would not work."""
    path = request.path
    if path.startswith(_NON_PAGE_PREFIXES) or path.count("/") == 1:
        return None
    if page := re.fullmatch(r"/([\w-]+)/", path):
        return redirect(f"../{page[1]}?{urlencode(request.args)}".removesuffix("?"))
    problem = "There is no such page. If a proxy leaves its prefix in the path, name that with `kperf serve --prefix`."
    return Response(problem, 404, mimetype="text/plain")


def without_prefix(application: Wsgi, prefix: str) -> Wsgi:
    """Wraps the application to remove a prefix that the proxy leaves in the path."""
    root = "/" + prefix.strip("/")

    def stripped(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace")
        if path == root:
            return redirect(f"{quote(root)}/")(environ, start_response)
        if path.startswith(f"{root}/"):
            environ["PATH_INFO"] = environ["PATH_INFO"][len(root.encode()) :]
        return application(environ, start_response)

    return stripped if root != "/" else application
