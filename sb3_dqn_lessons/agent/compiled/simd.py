"""Matrix product, transpose and exponential for small float32 arrays, on the CPU's vector registers.

At these sizes a BLAS call spends much of its time repacking its operands, and it brings a thread pool that would have
to be limited and restored around every update. Nothing here is particular to DQN; a reader can skip this file.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import Indices, Matrix, Single, Strided, compiled

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
# A tile's sums must all fit in registers: AVX-512 has 32 of them, and AVX2 has 16.
_WIDE, _HEIGHT = (4, 5) if LANES == 16 else (2, 4)
MAX_TERM_COUNT = 64  # For one pass over the tiles. With more rows of `b`, they evict each other from the L1 cache.
_INT, _INDEX, _FLOATS = ir.IntType(32), ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)


def _make_index_vector(values: Any) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INT, LANES), list(values))


class _Emitter:
    """Writes the LLVM instructions that the intrinsics below share."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.builder = builder
        self.args = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, args, strict=True)
        ]

    def get_address(self, array: Any, row: Any, column: Any, kind: Any = _FLOATS) -> Any:
        down, across = cgutils.unpack_tuple(self.builder, array.strides)
        offset = self.builder.add(self.builder.mul(row, down), self.builder.mul(column, across))
        start = self.builder.bitcast(array.data, ir.IntType(8).as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [offset]), kind.as_pointer())

    def load_item(self, indices: Any, position: Any) -> Any:
        return self.builder.load(self.builder.gep(indices.data, [position]))

    def add_offset(self, index: Any, amount: int) -> Any:
        return self.builder.add(index, _INDEX(amount))

    def broadcast_scalar(self, value: Any) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
        return self.builder.shuffle_vector(
            self.builder.insert_element(empty, value, _INT(0)), empty, _make_index_vector([0] * LANES)
        )

    def call_intrinsic(self, name: str, returns: Any, *args: Any) -> Any:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), args)

    def load(self, address: Any, mask: Any = None) -> Any:
        if mask is None:
            return self.builder.load(address, align=4)
        return self.call_intrinsic(f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, address, _INT(4), mask, _FLOATS(None))

    def store(self, value: Any, address: Any, mask: Any = None) -> None:
        if mask is None:
            self.builder.store(value, address, align=4)
        else:
            self.call_intrinsic(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, _INT(4), mask)


def _make_tile_kernel(height: int, width: int, ragged: bool = False) -> Callable[..., None]:
    """Make the code for ``height`` rows and ``width`` vectors of ``c = a @ b``, starting at ``c[chosen[i], j]``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = _Emitter(context, builder, signature, args)
        c, a, b, chosen, terms, i, j, add = emit.args
        last, n_columns = emit.add_offset(chosen.nitems, -1), cgutils.unpack_tuple(builder, c.shape)[1]
        # Rows past the end repeat the last one, and columns past the end are masked off.
        rows = [
            emit.load_item(chosen, emit.call_intrinsic("llvm.smin.i64", _INDEX, emit.add_offset(i, r), last))
            for r in range(height)
        ]
        columns = [emit.add_offset(j, v * LANES) for v in range(width)]
        left = emit.broadcast_scalar(builder.trunc(builder.sub(n_columns, j), _INT))
        mask = builder.icmp_signed("<", _make_index_vector(range(LANES)), left) if ragged else None
        cells = [emit.get_address(c, row, column) for row in rows for column in columns]
        sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in cells]
        with builder.if_then(add):
            for total, cell in zip(sums, cells, strict=True):
                builder.store(emit.load(cell, mask), total)
        with cgutils.for_range(builder, terms.nitems) as loop:
            term = emit.load_item(terms, loop.index)
            vectors = [emit.load(emit.get_address(b, term, column), mask) for column in columns]
            for r, row in enumerate(rows):
                factor = emit.broadcast_scalar(builder.load(emit.get_address(a, row, term, ir.FloatType())))
                for vector, total in zip(vectors, sums[r * width :], strict=False):
                    fused = emit.call_intrinsic(
                        f"llvm.fmuladd.v{LANES}f32", _FLOATS, factor, vector, builder.load(total)
                    )
                    builder.store(fused, total)
        for total, cell in zip(sums, cells, strict=True):
            emit.store(builder.load(total), cell, mask)

    def infer_signature(_: Any, c: Any, a: Any, b: Any, chosen: Any, terms: Any, i: Any, j: Any, add: Any) -> Any:
        return types.void(c, a, b, chosen, terms, types.int64, types.int64, add), generate_code

    return intrinsic(infer_signature)


_wide_tile, _half_tile, _edge_tile = (
    _make_tile_kernel(_HEIGHT, _WIDE),
    _make_tile_kernel(8, _WIDE // 2),
    _make_tile_kernel(8, 1, ragged=True),
)


@compiled
def _multiply_tiles(c: Strided, a: Strided, b: Strided, rows: Indices, terms: Indices, add: bool) -> None:
    n_rows, n_columns = len(rows), c.shape[1]
    j = 0
    while j + _WIDE * LANES <= n_columns:
        for i in range(0, n_rows, _HEIGHT):
            _wide_tile(c, a, b, rows, terms, i, j, add)
        j += _WIDE * LANES
    if j + _WIDE * LANES // 2 <= n_columns:
        for i in range(0, n_rows, 8):
            _half_tile(c, a, b, rows, terms, i, j, add)
        j += _WIDE * LANES // 2
    while j < n_columns:
        for i in range(0, n_rows, 8):
            _edge_tile(c, a, b, rows, terms, i, j, add)
        j += LANES


@compiled
def matmul(c: Strided, a: Strided, b: Strided, rows: Indices, terms: Indices, add: bool) -> None:
    """Set ``c[rows]`` to ``a[rows][:, terms] @ b[terms]``, or add that. Rows of ``b`` and ``c`` must be contiguous."""
    for first in range(0, max(len(terms), 1), MAX_TERM_COUNT):
        _multiply_tiles(c, a, b, rows, terms[first : first + MAX_TERM_COUNT], add or first > 0)


@intrinsic
def _transpose_square(_: Any, out: Any, source: Any, i: Any, j: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = _Emitter(context, builder, signature, args)
        out, source, i, j = emit.args
        half = LANES // 2
        rows = [emit.load(emit.get_address(source, emit.add_offset(i, r), j)) for r in range(LANES)]
        zips = [
            _make_index_vector(start + lane // 2 + lane % 2 * LANES for lane in range(LANES)) for start in (0, half)
        ]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles are a transpose
            rows = [builder.shuffle_vector(rows[r], rows[r + half], order) for r in range(half) for order in zips]
        for r, row in enumerate(rows):
            emit.store(row, emit.get_address(out, emit.add_offset(j, r), i))

    return types.void(out, source, types.int64, types.int64), generate_code


@compiled
def transpose(out: Matrix, source: Matrix, n_rows: int, n_columns: int) -> None:
    """Copy ``source[:n_rows, :n_columns].T`` to the corner of ``out``."""
    whole_rows, whole_columns = n_rows - n_rows % LANES, n_columns - n_columns % LANES
    for i in range(0, whole_rows, LANES):
        for j in range(0, whole_columns, LANES):
            _transpose_square(out, source, i, j)  # type: ignore[call-arg]
    for i in range(whole_rows, n_rows):
        for j in range(whole_columns):
            out[np.uint64(j), np.uint64(i)] = source[np.uint64(i), np.uint64(j)]
    for j in range(whole_columns, n_columns):
        for i in range(n_rows):
            out[np.uint64(j), i] = source[i, np.uint64(j)]


@compiled
def exp(x: Single) -> Single:
    """Return ``e ** x`` with ``x`` held within ±40, in a form that vectorises, unlike the C library's."""
    f = np.float32
    x = f(-40) if x < -40 else x  # written so that NaN passes through
    x = f(40) if x > 40 else x
    power = np.floor(x * f(1.442695041) + f(0.5))
    r = x - power * f(0.693147181)
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720))))))
    power = power if power > -60 else f(-60)  # converting NaN to an integer is undefined
    return series * np.int32((np.int32(power) + 127) << 23).view(np.float32)
