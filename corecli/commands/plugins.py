"""`bench plugins`."""

from typing import Annotated

import typer

from corecli.commands.flags import JsonFlag
from corecli.output import print_json, stdout, table

app = typer.Typer(help="What is installed, and what it can do.", no_args_is_help=True)


@app.command("list")
def list_plugins(
    probe: Annotated[
        bool, typer.Option("--probe", help="Also import each framework, in a process of its own.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the plugins, whether each is usable and, if not, the command that fixes it."""
    from corecli.plugins.catalog import plugin_entries

    entries = plugin_entries(probe)
    if as_json:
        for entry in entries:
            print_json(entry)
        return
    listing = table("plugin", "version", "framework", "usable", "hooks")
    for entry in entries:
        listing.add_row(
            entry.name,
            entry.version,
            entry.framework_version,
            "yes" if entry.usable else "no",
            ", ".join(hook.removeprefix("bench_") for hook in entry.hooks),
        )
    stdout.print(listing, soft_wrap=False)
    for entry in entries:
        if entry.problem:
            stdout.print(f"\n{entry.name}: {entry.problem}", style="red")
        if entry.fix:
            stdout.print(f"  {entry.fix}")


@app.command("options")
def list_options(
    name: Annotated[str | None, typer.Argument(help="A plugin. Default: all.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the options that `--set NAME.OPTION=VALUE` takes, with defaults and meaning."""
    from corecli.plugins.catalog import option_entries

    entries = option_entries(name)
    if as_json:
        for entry in entries:
            print_json(entry)
        return
    listing = table("option", "type", "default", "meaning")
    listing.columns[0].no_wrap = True
    for entry in entries:
        listing.add_row(entry.key, entry.type, entry.default_text, entry.meaning)
    stdout.print(listing, soft_wrap=False)
