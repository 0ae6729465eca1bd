"""What an ensemble keeps in order to initialise a member again, long after training began."""

import dataclasses
from typing import Any, TypeAlias

from torch import Tensor, nn

from alf_lite.core.constructors import Remembered
from alf_lite.core.record import Record, record_of


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """How one node of a new member comes about: from a constructor, or else by ``reset_parameters``."""

    constructor: Remembered | None = None
    path: str = ""
    """Where the node is in what the constructor builds."""
    init: Remembered | None = None
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The first values of the attributes, or those that were assigned on the ensemble since."""
    assigned: frozenset[str] = frozenset()
    """The names of the latter."""

    # The rest serves only where there is no constructor.
    tensors: dict[str, Tensor | None] = dataclasses.field(default_factory=dict)
    """The first values of the tensors, apart from the parameters that a reset sets."""
    kept: tuple[str, ...] = ()
    """The other names that the node began with: those parameters, and whatever differed between stacked modules."""
    missed: tuple[str, ...] = ()
    """The tensors that may be random and that no reset sets, so that ``init`` has to."""
    constants: tuple[str, ...] = ()
    """The tensors of other people's code that no reset sets, and that were taken for constants."""
    problem: str | None = None
    """Why a reset without ``init`` may not be what the constructor did."""
    reverse: bool = False
    """Whether later children are reset first, so that a tied weight is initialised by its first owner."""
    twins: object = None
    """Shared by nodes that were copies of one another, as a target network is. They start alike in each member."""


Origins: TypeAlias = dict[nn.Module, Origin]


def origin_of(node: nn.Module) -> Origin:
    """The origin of a node of an ensemble."""
    return record_of(node).origin or Origin()


def amend(node: nn.Module, **changes: Any) -> None:
    """Change some fields of a node's origin."""
    origin = dataclasses.replace(origin_of(node), **changes)
    vars(node)["_record"] = dataclasses.replace(record_of(node), origin=origin)


def note_setting(node: nn.Module, name: str, value: object) -> None:
    """Let an attribute that was assigned on an ensemble hold for the members that a reset makes later."""

    def noted(record: Record) -> Record:
        origin = record.origin or Origin()
        origin = dataclasses.replace(
            origin, attributes=origin.attributes | {name: value}, assigned=origin.assigned | {name}
        )
        return dataclasses.replace(record, origin=origin, inner=record.inner and noted(record.inner))

    if name in vars(node) and name not in ("training", "_record", "ensemble_shape") and "_record" in vars(node):
        vars(node)["_record"] = noted(record_of(node))
