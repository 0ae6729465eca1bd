"""The ``alf-lite`` command: build an ensemble from gin files, then describe, check and time it."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin
import torch
from absl import flags
from torch import nn

from alf_lite.cli.bench import bench, compare_with_members
from alf_lite.config.building import built
from alf_lite.config.messages import suggestion
from alf_lite.config.reading import SHIPPED
from alf_lite.core.stacking import ensemble_size, fresh_copy, member
from alf_lite.members.editing import select
from alf_lite.summary import summary
from alf_lite.testing import assert_parallel_equivalent

DEFAULT_CONFIG = "redq_critic.gin"
_USAGE = """\
usage: alf-lite [summary|check|bench] [--gin_file=FILE]... [--gin_param=BINDING]...

Builds the ensemble that gin files describe. With no command it does all three:
  summary  print its table
  check    compare it with its members
  bench    time it beside a loop and vmap
"""


def run() -> None:
    """The console script."""
    sys.exit(main(sys.argv[1:]))


def main(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status: 1 for a bad config or a failed check, 2 for bad usage."""
    options = _define_flags()
    try:
        commands = options(["alf-lite", *arguments])[1:] or list(_COMMANDS)
        for command in commands:
            if command not in _COMMANDS:
                advice = f"; write --gin_file={command}" if command.endswith(".gin") else suggestion(command, _COMMANDS)
                raise flags.Error(f"unknown command {command}{advice}")
    except flags.Error as error:
        print(f"alf-lite: {error}\n{_USAGE.splitlines()[0]}", file=sys.stderr)
        return 2
    if options.help:
        print(_help(options))
        return 0
    try:
        torch.manual_seed(0)
        with built(options.gin_file or SHIPPED / DEFAULT_CONFIG, options.gin_param) as ensemble:
            if options.operative_config:
                Path(options.operative_config).write_text(gin.operative_config_str(), encoding="utf-8")
        for position, command in enumerate(commands):
            print("\n" * bool(position) + _COMMANDS[command](ensemble, options), flush=True)
    except Exception as error:
        if options.traceback:
            raise
        print("alf-lite: " + "; ".join([str(error) or repr(error), *getattr(error, "__notes__", ())]), file=sys.stderr)
        return 1
    return 0


def _define_flags() -> flags.FlagValues:
    # A set of our own, so that a script can import this module and still define --gin_file.
    options = flags.FlagValues()
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_multi_string(
        "gin_file", [], f"A gin file or shipped config; repeats. Default: {DEFAULT_CONFIG}.", **own
    )
    flags.DEFINE_multi_string("gin_param", [], "A binding that overrides the files; repeats.", **own)
    flags.DEFINE_string("operative_config", None, "Write the bindings that were used to this gin file.", **own)
    flags.DEFINE_integer("batch_size", 256, "The batch size for check and bench. Default: 256.", lower_bound=1, **own)
    flags.DEFINE_integer("rounds", 15, "How many times bench times each runner. Default: 15.", lower_bound=1, **own)
    flags.DEFINE_boolean("traceback", False, "Show the Python traceback of an error.", **own)
    flags.DEFINE_boolean("help", False, "Show this text.", short_name="h", **own)
    return options


def _help(options: flags.FlagValues) -> str:
    lines = [f"  --{name:<18}{options[name].help.splitlines()[0].rstrip(';')}" for name in options if name != "h"]
    shipped = ", ".join(sorted(path.name for path in SHIPPED.glob("*.gin")))
    return "\n".join([_USAGE, *lines, "", f"Shipped configs: {shipped}"])


def _check(ensemble: nn.Module, options: flags.FlagValues) -> str:
    n = ensemble_size(ensemble)
    compare_with_members(ensemble, options.batch_size)
    one = select(ensemble, [0])
    assert_parallel_equivalent(lambda: member(fresh_copy(one), 0).train(), n=min(n, 3))
    return (
        f"check passed: outputs and gradients equal those of its {n} members on a batch of {options.batch_size},\n"
        f"and an ensemble of {min(n, 3)} obeys the five laws, second-order gradients included."
    )


_COMMANDS: dict[str, Callable[[nn.Module, flags.FlagValues], str]] = {
    "summary": lambda ensemble, options: summary(ensemble),
    "check": _check,
    "bench": lambda ensemble, options: bench(ensemble, options.batch_size, options.rounds),
}
