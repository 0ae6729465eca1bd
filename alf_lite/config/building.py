"""Builds the ensemble that gin files describe, and refuses bindings that had no part in it."""

import contextlib
import re
from collections.abc import Iterator

from torch import nn

from alf_lite.config import internals
from alf_lite.config.internals import MACRO, Call, Key
from alf_lite.config.messages import plain_message, suggestion
from alf_lite.config.reading import Bindings, ConfigError, Files, Origins, loaded, read
from alf_lite.config.registration import ensemble

_ROOT = Call("", "alf_lite.ensemble")


def from_config(files: Files, bindings: Bindings = ()) -> nn.Module:
    """Build the ensemble that gin files describe by ``ensemble.network`` and ``ensemble.n``.

    Bindings made earlier have no effect on it, and gin's state is left as it was. A binding that nothing
    uses is a ``ConfigError``. A gin file can import modules, so load only files that you would run as code.

    Args:
        files: A path or a list of them. The name of a shipped config also serves. Later files override earlier ones.
        bindings: A statement such as ``"ensemble.n = 3"``, or a list of them. They override the files.

    >>> from_config("redq_critic.gin", "ensemble.n = 3").output_spec.shape
    (3,)
    """
    with built(files, bindings) as result:
        return result


def refuse_unused_bindings() -> None:
    """Raise a ``ConfigError`` if ``load_config`` made a binding that nothing has used, as with a mistyped scope.

    Call it once your script has built everything that it configures. ``from_config`` does this by itself.
    """
    _refuse_unused(loaded())


@contextlib.contextmanager
def built(files: Files, bindings: Bindings) -> Iterator[nn.Module]:
    """``from_config`` as a context, inside which gin's state is that of the files alone."""
    with internals.replaced({}):
        origins = read(files, bindings, {})
        if missing := [name for name in ("network", "n") if Key(_ROOT, name) not in origins]:
            advice = "write ensemble.network = @CriticNetwork() and ensemble.n = 10"
            raise ConfigError(f"nothing binds ensemble.{missing[0]}; {advice}")
        try:
            result = ensemble()
        except Exception as error:
            raise ConfigError(_explain_failure(error, origins)) from error
        _refuse_unused(origins)
        yield result


def _refuse_unused(origins: Origins) -> None:
    if unused := _unused(origins):
        raise ConfigError(_explain_unused(unused[0], origins))


def _unused(origins: Origins) -> list[Key]:
    calls = internals.used_parameters().items()
    used = {key for call, names in calls for name, key in internals.keys_in_effect(call).items() if name in names}
    return [key for key in origins if key not in used]


def _explain_unused(key: Key, origins: Origins) -> str:
    start = f"{origins[key]}: nothing uses {key}"
    used = internals.used_parameters()
    calls = [call for call in used if call.selector == key.call.selector]
    # The calls that left this parameter to gin. The library's own, such as those of TensorSpec, leave none.
    takers = [call for call in used if key.parameter in used[call]]
    alike = [call for call in takers if call in calls]
    for call in alike:
        winner = internals.keys_in_effect(call).get(key.parameter)
        if winner in origins and _within(call.scope, key.call.scope):
            return f"{start}, as {winner} overrides it at {origins[winner]}"
    if key.call.selector != MACRO and any(_within(call.scope, key.call.scope) for call in calls):
        return f"{start}, as the code that calls {key.call} passes {key.parameter} itself"
    advice = suggestion(str(key), [str(Key(call, key.parameter)) for call in alike or takers])
    if alike or key.call.selector == MACRO:
        return start + advice
    if calls:
        advice = suggestion(key.call.scope, [call.scope for call in calls])
        return f"{start}, as it is never called in the scope {key.call.scope}{advice}"
    return f"{start}; a binding reaches only the {key.call} that a reference or your own code builds{advice}"


def _explain_failure(error: Exception, origins: Origins) -> str:
    # Where each configurable is named. A reference without a scope takes that of its caller.
    named = {call: where for key, where in origins.items() for call in internals.references(key)}
    message, calls = plain_message(error), internals.failed_calls(error)
    if isinstance(error, RecursionError):
        calls = [call for call in calls if calls.count(call) > 1] or calls
        message = "it is built from itself; give the inner one its own scope, as in @inner/Sequential()"
    for call in calls:
        keys = [key for key in internals.keys_in_effect(call).values() if key in origins]
        blamed = [origins[key] for key in keys if re.search(rf"\b{key.parameter}\b", message)]
        if call == _ROOT:
            blamed.append(origins[Key(_ROOT, "network")])
        where = blamed[0] if blamed else named.get(call) or named.get(Call("", call.selector))
        if where:
            return _stray_scope(call, named, origins) or f"{where}: cannot build {call}: {message}"
    return f"cannot build the ensemble: {message}"


def _stray_scope(failed: Call, named: dict[Call, str], origins: Origins) -> str | None:
    """A mistyped scope often shows first as a missing argument, before its binding can be found unused."""
    for key in _unused(origins):
        scope = key.call.scope
        if key.call.selector == failed.selector and not any(_within(call.scope, scope) for call in named):
            advice = suggestion(scope, [call.scope for call in named if call.selector == failed.selector])
            return f"{origins[key]}: nothing uses {key}, as no reference has the scope {scope}{advice}"
    return None


def _within(scope: str, outer: str) -> bool:
    return not outer or f"{scope}/".startswith(f"{outer}/")
