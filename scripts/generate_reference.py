"""Rewrites the generated parts of docs/reference from the code.

    python scripts/generate_reference.py [--check]

A part lies between `<!-- generated: KIND ARGUMENT... -->` and `<!-- end -->`. Routes, request
fields and metrics are read from a real worker and router, which run on loopback for a few seconds.

Where the code has no words for a table's rows (the meaning of a field, or the weights that a family
was checked on), the last column is written in the page, and kept. A new row gets a placeholder
there, which fails `--check` until someone fills it in.
"""

import argparse
import dataclasses
import difflib
import inspect
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

import stoker
from stoker.cli import help as cli_help
from stoker.cli import vllm_options
from stoker.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
TINY_MODEL = ROOT / "tests/released/0.1.0/model"
PART = re.compile(r"(<!-- generated: (.*?) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
PLACEHOLDER = "UNDESCRIBED"
STOKER = [sys.executable, "-m", "stoker"]
ENVIRONMENT = {name: text for name, text in os.environ.items() if not name.startswith("STOKER_")}
START_SECONDS = 120


def table(header, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    lines = [f"| {line} |".replace("  ", " ") for line in lines]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def annotated_table(header, rows, old_text):
    """Adds each row's last cell, from the row of `old_text` that has the same first cell."""
    old_rows = (re.split(r" ?(?<!\\)\| ?", line)[1:-1] for line in old_text.splitlines())
    written = {cells[0]: cells[-1].replace(r"\|", "|") for cells in old_rows if cells}
    return table(header, [[*row, written.get(row[0]) or PLACEHOLDER] for row in rows])


def codes(names):
    return ", ".join(f"`{name}`" for name in names)


def command_line(_old_text):
    """A flag that is the same as in `serve` is only named."""

    def marked(text):
        return re.sub(r"(?<![\w`])(--[a-z][\w-]*|\*|\w+(?:://|\[,|@)[^ ]*[^ .,])", r"`\1`", text)

    def sections(name, command):
        yield f"## {name}\n\n{marked(inspect.cleandoc(command.help))}"
        groups = cli_help.flag_groups(command)
        shared = []
        for title, rows in groups.items():
            if command is not commands["serve"]:
                shared += [re.split("[ ,]", row[0])[0] for row in rows if row in of_serve]
                rows = [row for row in rows if row not in of_serve]
            if rows:
                yield table([title, ""], [[f"`{flag}`", marked(text)] for flag, text in rows])
        if shared:
            yield f"As for [`stoker serve`](#stoker-serve): {codes(shared)}."
        if note := cli_help.variables_note(command):
            yield re.sub(r"STOKER_\w+", r"`\g<0>`", marked(note))
        for inner_name, inner in getattr(command, "commands", {}).items():
            yield from sections(f"{name} {inner_name}", inner)

    commands = typer.main.get_command(app).commands
    of_serve = {row for rows in cli_help.flag_groups(commands["serve"]).values() for row in rows}
    index = [
        [f"[`stoker {name}`](#stoker-{name})", marked(cli_help.summary(command))]
        for name, command in commands.items()
    ]
    parts = [part for name, each in commands.items() for part in sections(f"stoker {name}", each)]
    return "\n\n".join([table(["Command", "Purpose"], index), *parts])


def vllm_flags(_old_text):
    ignored = sorted((vllm_options.IGNORED_SWITCHES + vllm_options.IGNORED_VALUES).split())
    refused = {}
    for name, feature in vllm_options.UNSUPPORTED.items():
        refused.setdefault(feature, []).append(f"--{name}")
    rows = [
        [codes(flags), codes(filter(None, feature.neutral)), feature.advice]
        for feature, flags in refused.items()
    ]
    return (
        "These are accepted, with no effect but a line in the log: "
        f"{codes(f'--{name}' for name in ignored)}.\n\n"
        + table(["Refused", "Unless it is", "Advice in the error"], rows)
    )


def models(old_text):
    listing = subprocess.check_output(
        [*STOKER, "models"], env=ENVIRONMENT | {"COLUMNS": "200"}, text=True
    )
    families, others = listing.split("\n\n")
    rows = [re.split(r" {2,}", line.strip()) for line in families.splitlines()[1:]]
    rows.append(others.strip().split(": "))
    rows = [[title, codes(types.split(", "))] for title, types in rows]
    return annotated_table(["Family", "`model_type`", "Checked on"], rows, old_text)


def python_api(old_text):
    def described(name, function):
        parameters = [
            str(each.replace(annotation=each.empty))
            for each in inspect.signature(function).parameters.values()
            if each.name != "self"
        ]
        kinds = [each.kind for each in inspect.signature(function).parameters.values()]
        if (keyword := inspect.Parameter.KEYWORD_ONLY) in kinds:
            parameters.insert(len(parameters) - len(kinds) + kinds.index(keyword), "*")
        call = f"{name}({', '.join(parameters)})"
        return f"`{call}`\n\n{inspect.getdoc(function)}"

    def default(field):
        value = field.default_factory() if callable(field.default_factory) else field.default
        return [] if value is dataclasses.MISSING else [f"`{value!r}`"]

    old_sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", old_text, re.M | re.DOTALL))
    parts = []
    for name in (name for name in stoker.__all__ if not name.startswith("_")):
        value = getattr(stoker, name)
        parts.append(f"## {name}")
        if dataclasses.is_dataclass(value):
            rows = [[f"`{each.name}`", *default(each)] for each in dataclasses.fields(value)]
            width = max(map(len, rows))
            rows = [[*row, "required"][:width] for row in rows]
            header = [*["Field", "Default"][:width], "Meaning"]
            old_section = old_sections.get(name, "")
            parts += [inspect.getdoc(value), annotated_table(header, rows, old_section)]
        elif inspect.isclass(value) and issubclass(value, Exception):
            bases = codes(base.__name__ for base in value.__bases__)
            parts.append(f"An exception, derived from {bases}. {inspect.getdoc(value)}")
        else:
            parts.append(described(name, value))
            for member, method in vars(value).items():
                if inspect.isfunction(method) and not member.startswith("_"):
                    parts += [f"### {name}.{member}", described(member, method)]
    return "\n\n".join(parts)


@contextmanager
def running(*arguments, **variables):
    """Yields the URL of a `stoker` server, once it is healthy."""
    command = [*STOKER, *map(str, arguments), "--port", "0"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=ENVIRONMENT | variables, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (ready := re.search(r"Serving .*at ([\w:/.]+)", Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"stoker {arguments[0]} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield ready[1]
        finally:
            process.terminate()


def fetch(url, body=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body and json.dumps(body).encode(), START_SECONDS) as response:
        return response.read().decode()


class Servers:
    """What a worker and a router say of themselves."""

    def __init__(self):
        flags = ["--model-repository", ROOT / "examples/repository", "--kv-cache-tokens", 256]
        flags += ["--allow-runtime-lora-updating", "--load-on-demand"]
        key = "--fleet-key", secrets.token_hex(24)
        with (
            tempfile.TemporaryDirectory() as folder,
            running(
                *("serve", TINY_MODEL, *flags, *key, "--kv-disk-cache", folder),
                **dict.fromkeys(("HF_HUB_CACHE", "OLLAMA_MODELS"), folder),  # no other model
            ) as worker,
            running("route", *key, "--discover", worker.replace("http:", "dns:")) as router,
        ):
            # A router's series for a worker begin with its first request.
            fetch(f"{router}/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 2})
            urls = {"worker": worker, "router": router}
            specs = {role: json.loads(fetch(f"{url}/openapi.json")) for role, url in urls.items()}
            self._metrics = {role: fetch(f"{url}/metrics") for role, url in urls.items()}
        self._operations, self._roles, self._schemas = {}, {}, {}
        for role, spec in specs.items():
            self._schemas |= spec["components"]["schemas"]
            for path, methods in spec["paths"].items():
                for method, operation in methods.items():
                    self._operations[method.upper(), path] = operation
                    self._roles.setdefault((method.upper(), path), []).append(role)
        self._listed = set()  # each (path, field) that a table has had

    def routes(self, _old_text):
        rows = [
            [f"`{' '.join(route)}`", ", ".join(self._roles[route]), operation["description"]]
            for route, operation in sorted(self._operations.items(), key=lambda item: item[0][1])
        ]
        return table(["Route", "On", "Purpose"], rows)

    def fields(self, old_text, *paths):
        """The fields that all of `paths` have, and that no earlier table has listed for them."""
        bodies = [self._body(path) for path in paths]
        rows = []
        for name, schema in bodies[0]["properties"].items():
            is_shared = all(body["properties"].get(name) == schema for body in bodies)
            if is_shared and (paths[0], name) not in self._listed:
                self._listed |= {(path, name) for path in paths}
                default = schema.get("default")
                shown = "" if default in (None, "", []) or isinstance(default, dict) else default
                shown = "" if shown == "" else f"`{json.dumps(shown)}`"
                is_required = name in bodies[0].get("required", ())
                rows.append([f"`{name}`", _type(schema), "required" if is_required else shown])
        return annotated_table(["Field", "Type", "Default", "Meaning"], rows, old_text)

    def unlisted_fields(self):
        return [
            f"no table lists the field {name} of {path}"
            for (method, path), operation in self._operations.items()
            if method == "POST" and "requestBody" in operation
            for name in self._body(path)["properties"]
            if (path, name) not in self._listed
        ]

    def metrics(self, _old_text, role):
        rows = []
        for family in text_string_to_metric_families(self._metrics[role]):
            if not family.name.endswith("_created") and not family.name.startswith("process_"):
                name = family.name + "_total" * (family.type == "counter")
                labels = sorted({key for each in family.samples for key in each.labels} - {"le"})
                kind = "untyped" if family.type == "unknown" else family.type
                rows.append([f"`{name}`", kind, ", ".join(labels), family.documentation])
        return table(["Name", "Type", "Labels", "Meaning"], rows)

    def _body(self, path):
        schema = self._operations["POST", path]["requestBody"]["content"]["application/json"]
        return self._schemas[schema["schema"]["$ref"].rpartition("/")[2]]


def _type(schema):
    if "enum" in schema or "const" in schema:
        return codes(schema.get("enum") or [schema["const"]])
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(each for each in map(_type, schema["anyOf"]) if each))
    kind = "object" if "$ref" in schema else schema.get("type", "several")
    return "" if kind == "null" else kind


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if stale")
    is_check = parser.parse_args().check
    servers = Servers()
    kinds = [command_line, vllm_flags, models, python_api]
    kinds += [servers.routes, servers.fields, servers.metrics]
    by_name = {each.__name__: each for each in kinds}

    def rewritten(part):
        kind, *arguments = part[2].split()
        return f"{part[1]}\n{by_name[kind](part[3], *arguments)}\n\n{part[4]}"

    problems = []
    for page in sorted((ROOT / "docs/reference").glob("*.md")):
        old = page.read_text(encoding="utf-8")
        new = PART.sub(rewritten, old)
        problems += [f"{page.name}: {line}" for line in new.splitlines() if PLACEHOLDER in line]
        if new != old and is_check:
            changes = difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm="")
            problems += [f"{page.name} is stale; run scripts/generate_reference.py", *changes]
        elif new != old:
            page.write_text(new, encoding="utf-8")
    sys.exit("\n".join(problems + servers.unlisted_fields()) or 0)


if __name__ == "__main__":
    main()
