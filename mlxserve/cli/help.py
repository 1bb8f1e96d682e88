"""How `--help` is laid out: an example, the commands, and then the flags under headings."""

import itertools
from typing import Any

import click

_OLLAMAS_NAMES = {"ls": "list", "ps": "status", "show": "inspect", "stop": "unload"}


class GroupedOption(click.Option):
    """A flag that is listed under a heading. With `hides_negative`, its --no- form is not listed."""

    def __init__(self, declarations: list[str], *, heading: str, hides_negative: bool = False, **rest: Any):
        super().__init__(declarations, **rest)
        self.heading = heading
        self._hides_negative = hides_negative

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return (self.opts[0], record[1]) if record and self._hides_negative else record


class CommandWithHeadings(click.Command):
    """For a command with too many flags for one list."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = [(_heading(option), option.get_help_record(ctx)) for option in self.get_params(ctx)]
        listed.sort(key=lambda pair: pair[0] != "Options")  # a command's own flags come first
        for heading, pairs in itertools.groupby(listed, key=lambda pair: pair[0]):
            with formatter.section(heading):
                formatter.write_dl([record for _, record in pairs if record])


class MainGroup(CommandWithHeadings, click.Group):
    """Its commands are listed in the order given, and answer to Ollama's names for them too."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, _OLLAMAS_NAMES.get(cmd_name, cmd_name))

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)


def _heading(option: click.Parameter) -> str:
    return option.heading if isinstance(option, GroupedOption) else "Options"
