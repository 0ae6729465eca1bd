"""A transformer block with learned positions."""

import math

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.core.layer import Layer, unbound
from alf_lite.core.values import Shared
from alf_lite.errors import InputError, check_bool, check_choice, check_float, check_int
from alf_lite.layers.activation import Activation
from alf_lite.layers.containers import Sequential
from alf_lite.layers.fc import FC


class TransformerBlock(Layer):
    """``y = query + attention(norm(query), norm(memory))``, then ``y + mlp(norm(y))``.

    Args:
        d_model: The number of features.
        num_heads: The number of attention heads.
        memory_size: The length of the longest sequence.
        d_k: The size of a head's keys. The default is ``d_model // num_heads``.
        d_v: That of its values, with the same default.
        d_ff: The size of the MLP's hidden layer. The default is ``4 * d_model``.
        dropout: That of the attention's result, and after both layers of the MLP.
        activation: That of the hidden layer.
        positional_encoding: A learned key for each position (``"abs"``) or each distance from the query
            (``"rel"``), or ``"none"``.
        add_positional_encoding: Whether a head also returns the weighted mean of those keys.
        scale_attention_score: Whether to divide the scores by ``sqrt(d_k)``.

    >>> TransformerBlock(8, 2, memory_size=10)(torch.ones(5, 7, 8), query=torch.ones(5, 8)).shape
    torch.Size([5, 8])
    """

    _takes_nests = True
    _parts = ("norm1", "norm2", "dropout")

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        memory_size: int,
        d_k: int | None = None,
        d_v: int | None = None,
        d_ff: int | None = None,
        dropout: float = 0.0,
        activation: Activation = torch.relu,
        positional_encoding: str = "abs",
        add_positional_encoding: bool = True,
        scale_attention_score: bool = True,
    ) -> None:
        def projection(inputs: int, outputs: int) -> FC:
            return unbound(FC)(inputs, outputs, use_bias=False, kernel_initializer=nn.init.xavier_uniform_)

        super().__init__()
        self.d_model, self.memory_size = check_int("d_model", d_model), check_int("memory_size", memory_size)
        self.num_heads = heads = check_int("num_heads", num_heads, 1, d_model if None in (d_k, d_v) else None)
        d_k = check_int("d_k", d_model // heads if d_k is None else d_k)
        d_v = check_int("d_v", d_model // heads if d_v is None else d_v)
        d_ff = check_int("d_ff", 4 * d_model if d_ff is None else d_ff)
        kind = check_choice("positional_encoding", positional_encoding, ("abs", "rel", "none"))
        self.relative = kind == "rel"
        self.returns_positions = check_bool("add_positional_encoding", add_positional_encoding) and kind != "none"
        self.scale = d_k**-0.5 if check_bool("scale_attention_score", scale_attention_score) else 1.0
        self.q_proj, self.k_proj, self.v_proj = (projection(d_model, heads * size) for size in (d_k, d_k, d_v))
        self.o_proj = projection(heads * (d_v + d_k * self.returns_positions), d_model)
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout) if check_float("dropout", dropout, 0, 1) else None
        first, second = unbound(FC)(d_model, d_ff, activation), unbound(FC)(d_ff, d_model, dropout=dropout)
        self.mlp = unbound(Sequential)(first, *([nn.Dropout(dropout)] if dropout else []), second)
        self.qk_bias = nn.Parameter(torch.empty(heads, d_k))
        self.qp_bias = self.positional_encoding = None
        if kind != "none":
            self.qp_bias = nn.Parameter(torch.empty(heads, d_k))
            length = 2 * memory_size - 1 if self.relative else memory_size
            self.positional_encoding = nn.Parameter(torch.empty(length, d_k))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the queries' biases and the positions again."""
        nn.init.zeros_(self.qk_bias)
        if self.qp_bias is not None and self.positional_encoding is not None:
            nn.init.zeros_(self.qp_bias)
            nn.init.uniform_(self.positional_encoding, -0.1, 0.1)

    def forward(self, memory: Tensor, query: Tensor | None = None, mask: Tensor | Shared | None = None) -> Tensor:
        """Attend to ``memory``, ``[B, N, d_model]``. The result has the shape of the query.

        Args:
            query: ``[B, d_model]`` or ``[B, M, d_model]``. The default is ``memory``.
            mask: Booleans ``[B, N]`` or ``[B, M, N]``, or ``Shared`` ones without B, true where a slot is hidden.
        """
        return super().forward((memory, query, mask))

    def _compute(self, x: tuple[Tensor, Tensor | None, Tensor | Shared | None]) -> Tensor:
        memory, query, mask = x
        time = 1 + len(self.ensemble_shape)
        single = isinstance(query, Tensor) and query.ndim == time + 1
        queries = memory if query is None else query.unsqueeze(time) if single else query
        for part in (memory, queries):
            fits = isinstance(part, Tensor) and part.ndim == time + 2 and part.shape[0] == memory.shape[0]
            if not fits or part.shape[-1] != self.d_model or part.shape[time] > self.memory_size:
                wanted = ", ".join(map(str, ("B", *self.ensemble_shape, "length", self.d_model)))
                raise InputError(
                    f"expected a memory and a query [{wanted}] no longer than memory_size = {self.memory_size}, "
                    f"got {nest.describe(memory)} and {nest.describe(queries)}"
                )
        keys = self.norm1(memory)
        heads = self._attend(keys if query is None else self.norm1(queries), keys, mask).flatten(-2)
        y = queries + self.o_proj(heads if self.dropout is None else self.dropout(heads))
        y = y + self.mlp(self.norm2(y))
        return y.squeeze(time) if single else y

    def _attend(self, query: Tensor, memory: Tensor, mask: Tensor | Shared | None) -> Tensor:
        """Each head's result. In the formulas, m counts the queries, n the memory's slots and h the heads."""
        projected = self.q_proj(query), self.k_proj(memory), self.v_proj(memory)
        q, k, v = (part.unflatten(-1, (self.num_heads, -1)) for part in projected)
        scores = torch.einsum("...mhd,...nhd->...mhn", q + self.qk_bias.unsqueeze(-3), k)
        table = "...mnd" if self.relative else "...nd"
        if self.qp_bias is not None and self.positional_encoding is not None:
            index = torch.arange(k.shape[-3], device=q.device)
            if self.relative:
                index = self.memory_size - 1 + torch.arange(q.shape[-3], device=q.device).unsqueeze(1) - index
            positions = self.positional_encoding.index_select(-2, index.flatten()).unflatten(-2, index.shape)
            scores = scores + torch.einsum(f"b...mhd,{table}->b...mhn", q + self.qp_bias.unsqueeze(-3), positions)
        scores = scores * self.scale
        weights = (scores if mask is None else scores.masked_fill(_hidden(mask, scores), -math.inf)).softmax(-1)
        result = torch.einsum("...mhn,...nhd->...mhd", weights, v)
        if self.returns_positions:
            return torch.cat([result, torch.einsum(f"b...mhn,{table}->b...mhd", weights, positions)], -1)
        return result


def _hidden(mask: Tensor | Shared, scores: Tensor) -> Tensor:
    """``mask`` with the axes of ``scores``, ``[B, ..., M, heads, N]``."""
    *leading, queries, _, slots = scores.shape
    mask, leading = (mask.value, []) if isinstance(mask, Shared) else (mask, leading)
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        rows = mask.unsqueeze(-2) if mask.ndim == len(leading) + 1 else mask
        if rows.shape in ((*leading, 1, slots), (*leading, queries, slots)):
            return rows.unsqueeze(-2)
    got = f"{nest.describe(mask)} of {getattr(mask, 'dtype', 'other values')}"
    raise InputError(f"expected mask to be booleans {[*leading, slots]} or {[*leading, queries, slots]}, got {got}")
