"""The record of one kernel call, called an op. A tape is a numpy array of ops.

Compiled code cannot read Python objects, so an op holds only numbers: sizes, strides and raw
addresses. All kinds of op share one record type, `OP`. `Kind` says which fields each kind reads,
and `OP` says what each field holds. A field that an op does not use is zero.
"""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.simd import advance, pointer


class Kind(IntEnum):
    """What an op does. The comment on each kind names, in backquotes, the fields that it uses."""

    # `out` = the row of `matrix` for each token, or zeros for a token outside `vocabulary`.
    EMBED = 0
    # `out` = `x` times `matrix`, plus `bias`. If the matrix has a rounding, `x` is the `rounded`
    # of an earlier op. If its rows are members of `groups`, `matrix` is a stack,
    # and the groups' biases are `bias_stride` apart. With `num_heads`, each head of `x` has its own
    # matrix of a stack, and its part of `out` is padded to whole tiles.
    LINEAR = 1
    # Add `x` to `residual` in place, and set `out` = `norm` of the sum. `residual` is optional.
    ADD_RMS_NORM = 2
    # `x` has queries, keys and values. Apply the optional `query_norm`, `key_norm` and
    # `value_norm`, and rope. Write the queries to `out`, and the rest to the pool of `attention`.
    ROPE_AND_STORE = 3
    # `out` = the attention of the queries in `x` to the pool of `attention`, by `plan`. It needs
    # `zeros`. With `left`, a row sees only the positions that a SELECT_KEYS has listed there.
    ATTEND = 4
    # `out` = the `activation` of `x`.
    ACTIVATE = 5
    # `out` = those rows of `x` whose logits are wanted.
    OUTPUT_ROWS = 6
    # `out` = the columns of the optional `left`, followed by those of `x`.
    JOIN = 7
    # `out` = the columns of `x`, taken in `order`.
    REORDER = 8
    # Write each row of `x` to its token's place in `states`.
    STORE_STATES = 9
    # `out` = what `states` has for the token before each row's.
    PREVIOUS_STATES = 10
    # `rounded` = `x` after `rounding`. Integers have a scale for every `run_length` columns. An
    # ADD_RMS_NORM or an ACTIVATE may have these three fields too, and then rounds its `out`.
    ROUND = 11
    # `x` has a router's logits. List each row's experts and their weights in `groups`.
    CHOOSE_TOP = 12
    # List each row's adapter slot in `groups`.
    CHOOSE_ADAPTER = 13
    # Sort the choices in `groups` by group, which fills in the rest of its tables.
    SORT_MEMBERS = 14
    # `out` = a copy of a row of `x` for each member of `groups`.
    SPREAD = 15
    # `x` has a row for each member of `groups`. Add each row's members by weight onto `residual`
    # in place, or without one, write their sum to `out`.
    COMBINE = 16
    # `out` = `x` times `scale`, plus the optional `left`.
    SCALE_ADD = 17
    # `out` = the mean squares of the first `query_width` columns of `x`, and the next `key_width`.
    QK_MEAN_SQUARES = 18
    # Apply `query_norm` and `key_norm` to those columns in place, with the mean squares in `left`.
    QK_NORM = 19
    # `out` = `x`, with `norm` and the optional `bias` applied to every `group_size` columns.
    GROUP_NORM = 20
    # Apply the rope of `attention` to each head of `x`, in place.
    ROTATE = 21
    # Write each row of `x` to the pool of `attention`, as a key.
    STORE_KEYS = 22
    # `out` = the int32 positions of the best keys of `attention`, in order. `x` has the queries,
    # and `left` the weights of their heads. It needs `zeros`.
    SELECT_KEYS = 23
    # `out` = the `recurrence` of `x`. This stores the matrices of the states.
    RECUR = 24
    # Store the rest of the states of `recurrence`, which a RECUR must read first.
    KEEP_INPUTS = 25
    # `out` = the row of `table` that the batch lists for each row, or else the optional `x`.
    LOAD_ROWS = 26
    # Write each row of `x` to the row of `table` that the batch lists for it.
    STORE_ROWS = 27


class Function(IntEnum):
    """The kinds of `Activation`, by their names in capitals."""

    SILU = 0
    GELU_TANH = 1
    CLAMPED_SILU = 2
    SOFT_CAP = 3
    SIGMOID = 4
    RELU2 = 5
    GELU = 6
    CLAMP = 7


class Rounding(IntEnum):
    """What the inputs of a product are rounded to."""

    NONE = 0
    INT16 = 1
    INT8 = 2
    BFLOAT16 = 3


def _record(**field_types: Any) -> np.dtype[Any]:
    return np.dtype(list(field_types.items()), align=True)


# Sizes and strides count items, and not bytes. An address of 0 means that the operand is absent.
_INT = np.int64
_FLAG = np.int64
_ADDRESS = np.int64

RECURRENCE_SIZES = (
    "num_heads", "key_dim", "value_dim", "conv_size", "is_delta", "conv_width", "input_width",
    "num_kept_tokens", "padded_value_dim", "inputs_offset", "length_offset",
)  # fmt: skip

# Activations in float32. A kernel may read and write a row up to the next multiple of 64 columns.
_ROWS = _record(address=_ADDRESS, width=_INT, stride=_INT)
_NORM = _record(weight=_ADDRESS, eps=np.float32)
_ACTIVATION = _record(function=_INT, gated=_FLAG, alpha=np.float32, limit=np.float32)
_VOCABULARY = _record(first_token=_INT, num_tokens=_INT)
_MATRIX = _record(
    panels=_ADDRESS,  # Its panels, one after another. `linear.py` describes them.
    item_type=_INT,  # The `type_number` of its layout.
    panel_size=_INT,  # The stride from one panel to the next.
    width=_INT,  # Its number of outputs.
    depth=_INT,  # Its number of inputs.
    group_size=_INT,  # How many inputs share a zero point and a scale.
    zeros=_ADDRESS,  # uint8 [panel, group, 16]: the zero points. FP4 has one for all.
    scales=_ADDRESS,  # float32 [panel, group, 16]: the scales, if it is quantized. FP4's are bytes.
    row_scales=_ADDRESS,  # float32 [panel, 16]: for FP4, one more factor for each output.
    scale_shift=_INT,  # For FP4, how far left a scale's byte moves to become a float32,
    scale_factor=np.float32,  # which is then multiplied by this.
    tables=_ADDRESS,  # uint8 [strip, 16]. `compact.py` describes this and the next two.
    exceptions=_ADDRESS,  # int64 [exception]
    exception_starts=_ADDRESS,  # int64 [strip]: the strip's first exception.
)
_STATES = _record(
    address=_ADDRESS,  # float16 [page, kv_head, token, column]
    page_stride=_INT,
    head_stride=_INT,
    page_size=_INT,
    columns_per_head=_INT,
)
# Each row makes `top_k` choices of a group. `groups.py` describes the tables.
_GROUPS = _record(
    num_groups=_INT,
    top_k=_INT,
    first_expert=_INT,  # The expert that is group 0 on this rank.
    normalize=_FLAG,  # Whether a row's weights are scaled to add up to 1.
    choice_bias=_ADDRESS,  # This and the next three are those of `Routing`.
    num_clusters=_INT,
    top_clusters=_INT,
    expert_scales=_ADDRESS,
    choice_groups=_ADDRESS,  # int32 [choice]: the group that is chosen, or -1 for none here.
    choice_weights=_ADDRESS,  # float32 [choice]
    choice_members=_ADDRESS,  # int32 [choice]: the member that the choice became.
    member_rows=_ADDRESS,  # int32 [member]: the row that made the choice.
    group_starts=_ADDRESS,  # int32 [group + 1]: the group's first member.
)
_ATTENTION = _record(
    kv=_ADDRESS,  # The pool at this layer. `spans.py` describes it.
    page_stride=_INT,
    head_stride=_INT,
    page_size=_INT,
    num_heads=_INT,
    num_kv_heads=_INT,
    head_dim=_INT,
    window=_INT,  # The whole context, for a layer without a sliding window.
    first_key=_INT,  # A key before this position is hidden from every query but its own.
    rope=_ADDRESS,  # float32 [position, 2 * pair]: the cosines, and then the sines.
    num_pairs=_INT,
    pair_distance=_INT,  # How far apart two dimensions are that rope turns together.
    rope_axes=_ADDRESS,  # This and the next nine are those of `Attention`.
    two_way=_FLAG,
    query_scales=_ADDRESS,
    score_scale=np.float32,
    sinks=_ADDRESS,
    key_scale=np.float32,
    value_scale=np.float32,
    shares_kv=_FLAG,
    in_state_pool=_FLAG,
    latent_start=_INT,  # If this is set, a value is the part of its key from this dimension on.
)
# The addresses are those of `Recurrence`, and the sizes those of `RecurrenceShape`.
_RECURRENCE = _record(
    states=_ADDRESS,
    page_stride=_INT,
    group_stride=_INT,
    page_size=_INT,
    num_groups=_INT,
    conv_weight=_ADDRESS,
    conv_bias=_ADDRESS,
    rates=_ADDRESS,
    step_biases=_ADDRESS,
    skips=_ADDRESS,
    **dict.fromkeys(RECURRENCE_SIZES, _INT),
)
OP = _record(
    kind=_INT,
    outputs_only=_FLAG,  # Whether it runs over the batch's output rows, and not all its rows.
    rows_are_members=_FLAG,  # Whether it runs over those rows' members in `groups` instead.
    groups=_GROUPS,
    vocabulary=_VOCABULARY,  # The tokens that this rank's embedding table has.
    x=_ROWS,  # The input.
    residual=_ROWS,  # A sum that the op adds to in place.
    out=_ROWS,
    matrix=_MATRIX,
    order=_ADDRESS,  # int32 [column]: the column of `x` that each column of `out` takes.
    rounded=_ROWS,
    rounding=_INT,
    run_length=_INT,  # How many rounded activations share a scale.
    states=_STATES,
    bias=_ADDRESS,  # float32 [column]. A product without a bias is given zeros.
    bias_stride=_INT,
    scale=np.float32,
    activation=_ACTIVATION,
    norm=_NORM,
    query_norm=_NORM,
    key_norm=_NORM,
    value_norm=_NORM,
    query_width=_INT,
    key_width=_INT,
    num_heads=_INT,
    group_size=_INT,
    recurrence=_RECURRENCE,
    attention=_ATTENTION,
    plan=_INT,  # Which of the step's `Bundles` it uses. Layers with equal heads share theirs.
    left=_ROWS,
    table=_ROWS,  # Its rows have no padding.
    zeros=_ADDRESS,  # 64 float32 zeros, for the sums of attention scores to start from.
)
Op: TypeAlias = Any
"""One item of an array of `OP`. Compiled code reads its fields as attributes."""


@kernel
def floats(address: int) -> Pointer:
    """Return a pointer to the float32 values at an address."""
    return pointer(address, np.float32)


@kernel
def integers(address: int) -> Pointer:
    """Return a pointer to the int32 values at an address."""
    return pointer(address, np.int32)


@kernel
def row_of(rows: Any, row: int) -> Pointer:
    """Return a pointer to one row of an op's `x`, `out`, `residual` or `left`."""
    return advance(floats(rows.address), row * rows.stride)
