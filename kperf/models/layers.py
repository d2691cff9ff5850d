"""Builds a config's layers from the blocks of its family."""

from typing import NamedTuple

from kperf.models.config_keys import MOST_LAYERS
from kperf.models.decoder import Attention, Block, Layer, State, Weight
from kperf.models.families import BlockRule, CacheRule, Family, MatrixRule, StateRule
from kperf.models.formulas import Config, Formula, Scope
from kperf.models.quantized_modules import Scheme
from kperf.models.sharding import peak_class
from kperf.records import dtypes

_MAX_KIND_LENGTH = 60


class Decoder(NamedTuple):
    """A model's layers and head, before sharding."""

    layers: tuple[Layer, ...]
    head: Weight  # unquantized
    vectors: int  # elements of the norms and other small weights
    tables: int  # elements of the lookup tables, other than the embedding


def build(family: Family, config: Config, dtype: str, scheme: Scheme) -> Decoder:
    first = Scope(config, family.let, 0)
    hidden = first.whole("hidden", "the hidden size")
    head = _plain_weight("lm_head", first.size("vocab_size"), hidden, dtype, first.value("head_bias"))
    layers = []
    vectors = 0
    tables = 0
    for index in range(first.whole("layers", "the number of layers", maximum=MOST_LAYERS)):
        scope = Scope(config, family.let, index)
        if not scope.value("kind in kinds"):
            layers.append(Layer((), str(scope.value("kind")).replace("_", " ")[:_MAX_KIND_LENGTH] or "no kind"))
            continue
        rules = {name: rule for name, rule in family.blocks.items() if scope.value(rule.when)}
        blocks = (_block(name, rule, scope, dtype, scheme) for name, rule in rules.items())
        layers.append(Layer(tuple(block for block in blocks if block.weights or block.attention or block.state)))
        for formula in ("vectors", *(rule.vectors for rule in rules.values())):
            vectors += scope.whole(formula, "the size of the norms", minimum=0)
        tables += sum(scope.whole(rule.table, "the size of a table", minimum=0) for rule in rules.values())
    return Decoder(tuple(layers), head, vectors, tables)


def _plain_weight(role: str, n: int, k: int, dtype: str, has_bias: bool) -> Weight:
    return Weight(role, n, k, dtype, peak_class(dtype), bias_width=dtypes.DTYPES[dtype].width if has_bias else 0)


def _block(name: str, rule: BlockRule, scope: Scope, dtype: str, scheme: Scheme) -> Block:
    attention = _attention(rule.cache, scope) if rule.cache else None
    weights = []
    for matrix in rule.matrices:
        if scope.value(matrix.when):
            weight = _weight(matrix, rule, scope, dtype)
            is_plain = scope.value(matrix.is_plain)
            weights.append(weight if is_plain else scheme.quantized(weight, scope.layer, name, matrix))
    return Block(name, tuple(weights), attention, _state(rule.state, scope, dtype) if rule.state else None)


def _weight(matrix: MatrixRule, rule: BlockRule, scope: Scope, dtype: str) -> Weight:
    n = scope.whole(matrix.n, f"the outputs of {matrix.role}")
    k = scope.whole(matrix.k, f"the inputs of {matrix.role}")
    weight = _plain_weight(matrix.role, n, k, dtype, scope.value(matrix.bias))
    weight = weight._replace(parts=scope.whole(matrix.parts, f"the parts of {matrix.role}"), split=matrix.split)
    if not scope.value(matrix.is_routed):
        return weight
    experts = scope.whole(rule.experts, "the number of experts")
    return weight._replace(experts=experts, top_k=scope.whole(rule.top_k, "a token's experts", maximum=experts))


def _attention(rule: CacheRule, scope: Scope) -> Attention:
    heads = scope.whole(rule.heads, "the number of heads")
    kv_heads = scope.whole(rule.kv_heads, "the number of KV heads")
    if heads % kv_heads:
        raise scope.fault(f"{kv_heads} KV heads do not divide the {heads} attention heads; correct num_key_value_heads")
    window = scope.whole(rule.window, "the window", minimum=0)
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=scope.whole(rule.head_dim, "the size of a head"),
        v_head_dim=scope.whole(rule.v_head_dim, "the size of a value", minimum=0),
        kv_dim=scope.whole(rule.kv_dim, "the size of a cached entry"),
        window=window or None,
        chunked=bool(window and scope.value(rule.chunked)),
        top_k=scope.whole(rule.top_k, "the number of selected entries", minimum=0) or None,
        ratio=scope.whole(rule.ratio, "the tokens per entry"),
        pending=scope.whole(rule.pending, "the size of an unfinished entry", minimum=0),
        read_as=_dtype(rule.read_as, scope),
        is_shared=bool(scope.value(rule.is_shared)),
    )


def _state(rule: StateRule, scope: Scope, dtype: str) -> State:
    return State(
        recurrent=scope.whole(rule.recurrent, "the size of the state"),
        dtype=_dtype(rule.dtype, scope) or dtype,
        convolution=scope.whole(rule.convolution, "the size of the convolution's state", minimum=0),
        parts=scope.whole(rule.parts, "the parts of the state"),
    )


def _dtype(formula: Formula, scope: Scope) -> str | None:
    if (name := str(scope.value(formula))) in ("", "auto"):
        return None
    if not (found := dtypes.find(name)):
        raise scope.fault(f"`{formula}` is {name!r:.60}, which is not a dtype such as float32")
    return found
