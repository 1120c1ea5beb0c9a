"""What every architecture shares: its settings' common fields, and embedding, layers, norm and head."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.config.schema import BadKey, Section
from hotspa_jax.errors import InputError
from hotspa_jax.meshes.hetu import tensor_of
from hotspa_jax.meshes.layouts import FP32, WeightSpec
from hotspa_jax.meshes.strategy import ExpertSizes
from hotspa_jax.model import config_json
from hotspa_jax.model.compression import fitted
from hotspa_jax.model.lora import FACTORS, Lora
from hotspa_jax.model.parallel import Auxiliary, Linear, Matrix, Parallel, Row
from hotspa_jax.model.patterns import matching
from hotspa_jax.model.quantized import CODES, SCALES, Kind
from hotspa_jax.model.rope import RopeScaling, rotation
from hotspa_jax.model.stored import Stored

Weights = dict[str, Array]  # by dotted path; those under "layers." are stacked on a leading axis
EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
HOW_TRAINED = ("lora", "quantize", "freeze", "compress")  # fields of this trainer's, which no config.json has
Tree = TypeVar("Tree")


class Architecture(Section, abc.ABC):
    """A model's settings, named as in a Hugging Face config.json."""

    transformers_class: ClassVar[str | None] = None  # the one that loads an export, if not NameForCausalLM
    transformers_defaults: ClassVar[Mapping[str, Any]] = {}  # where a config.json is silent, if not this class's
    transformers_ignores: ClassVar[tuple[str, ...]] = ()  # fields that other models have, and this one has not
    spellings: ClassVar[tuple[tuple[str, str], ...]] = ()  # each an older name of a field, and the field
    unused_tensors: ClassVar[tuple[str, ...]] = ("inv_freq",)  # how the names of a checkpoint's buffers end
    unused_modules: ClassVar[tuple[str, ...]] = ()  # of a checkpoint that holds more than this model
    dropouts: ClassVar[tuple[str, ...]] = ("attention_dropout",)  # fields that ask for noise, which is left out
    has_position_table: ClassVar[bool] = False  # so that no token can lie past its context

    model_type: str
    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rope_theta: Annotated[float, Field(gt=1)] = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of each head that RoPE turns
    rope_scaling: RopeScaling | None = None
    sliding_window: PositiveInt | None = None
    tie_word_embeddings: bool = False
    initializer_range: PositiveFloat = 0.02
    attention_dropout: Literal[0] = 0  # its masks would depend on the packing
    lora: Lora | None = None
    quantize: Kind | None = None  # the layers' matrices, under LoRA
    freeze: tuple[str, ...] = ()  # patterns of weights' names
    compress: CompressConfig | None = Field(None, exclude=True)  # the config's own section, from `under_compression`

    @abc.abstractmethod
    def layer(self, rngs: nnx.Rngs) -> nnx.Module:
        """One layer: `(x: [tokens/tp, hidden], row: Row) -> [tokens/tp, hidden]`, or that and an `Auxiliary`."""

    @abc.abstractmethod
    def final_norm(self) -> nnx.Module: ...

    def of_layer(self, layer: int) -> Self:
        """These settings with one layer's own `sliding_window` and RoPE, where layers differ in them."""
        return self

    def after_look_up(self, rngs: nnx.Rngs) -> nnx.Module | None:
        """What follows the look-up of tokens, if anything: `(x: [tokens, hidden], positions: [tokens]) -> x`."""
        return None

    def to_logits(self, products: Array) -> Array:
        """The logits, each from its own product with the head."""
        return products

    @property
    def id_without_gradient(self) -> int | None:
        """A token whose look-up gives its embedding no gradient, as in PyTorch's `Embedding`."""
        return None

    @property
    def auxiliary_loss_factor(self) -> float:
        """Of the layers' auxiliary loss, beside the tokens' loss."""
        return 1.0

    @property
    def expert_sizes(self) -> ExpertSizes | None:
        """In a mixture of experts, a layer's."""
        return None

    def stored_name(self, path: str) -> str:
        """The name in a Hugging Face checkpoint of the weight at `path`, such as "layers.3.mlp.up_proj.weight"."""
        return path if path == HEAD else f"model.{path}"

    def stored_names(self, name: str) -> list[str]:
        """The names of a weight's tensors in a Hugging Face checkpoint: one, or one for each layer."""
        if not name.startswith("layers."):
            return [self.stored_name(name)]
        return [self.stored_name(name.replace(".", f".{n}.", 1)) for n in range(self.num_hidden_layers)]

    def stored_as(self, path: str) -> list[Stored]:
        """The ways in which a checkpoint may hold the weight at `path`. An export takes the first."""
        if not path.startswith("layers."):
            return [Stored(self.stored_names(path)[0])]
        _, layer, rest = path.split(".", 2)
        return [Stored(self.stored_names(f"layers.{rest}")[int(layer)])]

    def loaded_as(self, path: str) -> Stored:
        """The one of those ways in which Transformers holds a matrix once it is loaded. PEFT goes by that name."""
        return self.stored_as(path)[0]

    @classmethod
    def from_transformers(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Bring a config.json to this class's fields, with the meaning that it has in Transformers, or raise BadKey.

        This reads the fields that mean the same for every model, but leaves alone any that the class declares.
        """
        declared = cls.model_fields
        config_json.refuse_unsupported(config_json.without(stored, declared))
        fields = dict(cls.transformers_defaults) | config_json.without(stored, cls.transformers_ignores)
        fields |= {field: fields.pop(old) for old, field in cls.spellings if old in fields}
        if "layer_types" not in declared:
            switches = {key: fields[key] for key in config_json.WINDOW_SWITCHES if key in fields and key in declared}
            fields = config_json.with_one_window(fields) | switches
        if "rope_parameters" not in declared and fields.keys() & {"rope_parameters", "rope_scaling"}:
            fields = config_json.with_flat_rope(fields)
            if declared["rope_scaling"].annotation == RopeScaling | None:
                fields["rope_scaling"] = config_json.without_idle_rope(fields["rope_scaling"])
        return fields

    def transformers_config(self) -> dict[str, Any]:
        """The config.json of an export, in the spellings that Transformers 4 and 5 both read."""
        fields = self.model_dump(mode="json", exclude={*HOW_TRAINED}, exclude_none=True)
        fields |= {old: fields[field] for old, field in self.spellings} | {"num_key_value_heads": self.kv_heads}
        if self.partial_rotary_factor == 1 == type(self).model_fields["partial_rotary_factor"].default:
            del fields["partial_rotary_factor"]
        if self.rope_scaling:
            fields["rope_scaling"] = self.rope_scaling.transformers_config(self.max_position_embeddings)
            kind = self.rope_scaling.rope_type  # all but linear keep the original context in a field of their own
            original = self.rope_scaling.original_max_position_embeddings or self.max_position_embeddings
            # Llama 3's factor is no measure of a context that is extended already: Llama 3.2's is twice too large.
            if kind == "yarn" or (kind == "llama3" and self.max_position_embeddings <= original):
                fields["max_position_embeddings"] = self.context
        fields = config_json.without(fields, self.transformers_ignores)
        return {"architectures": [self.transformers_class or f"{type(self).__name__}ForCausalLM"], **fields}

    def under_compression(self, compress: CompressConfig | None) -> Self:
        """This model under a config's `compress` section, with the defaults that its shapes decide."""
        if compress and self.lora:
            raise InputError(
                "compress: cannot go with model.lora, since merged adapters would undo it; to save memory use "
                "model.quantize, and for a small model hotspa export --quantize"
            )
        return self.model_copy(update={"compress": compress and fitted(compress, inputs_of_matrices(self))})

    @property
    def as_merged(self) -> Self:
        """The model that is left when adapters are merged and quantized matrices widened."""
        return self.model_copy(update={"lora": None, "quantize": None, "freeze": ()})

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def head(self) -> str:
        """The name of the weight that gives the logits."""
        return EMBEDDING if self.tie_word_embeddings else HEAD

    @property
    def context(self) -> int:
        """The longest document that the positions were made for."""
        if self.rope_scaling is None:
            return self.max_position_embeddings
        original = self.rope_scaling.original_max_position_embeddings or self.max_position_embeddings
        return max(self.max_position_embeddings, int(original * self.rope_scaling.factor))

    def row(self, positions: Array, parallel: Parallel, start: int = 0) -> Row:
        """Build the attention mask and rotary angles that this device's layers need for a packed row.

        `positions`: [tokens], from 0 in each document. They follow `start` earlier tokens of the row.
        """
        cp = parallel.cp
        stop = start + len(positions)
        index = jnp.arange(start, stop, dtype=jnp.int32)
        reach = jnp.minimum(positions, min(self.sliding_window or stop, stop) - 1)
        rope = self.rotation(cp.shard(positions))
        return Row(cp.queries(index - reach), cp.queries(index), rope, parallel)

    def rotation(self, positions: Array) -> Array:
        rotary_dims = int(self.head_size * self.partial_rotary_factor)
        return rotation(positions, rotary_dims, self.rope_theta, self.rope_scaling, self.max_position_embeddings)

    @field_validator("freeze", mode="before")
    @classmethod
    def _one_pattern_is_a_list(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns or ()

    @field_validator("freeze")
    @classmethod
    def _order_does_not_matter(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(patterns)))

    @model_validator(mode="after")
    def _only_frozen_matrices_are_quantized(self) -> Self:
        if self.quantize and not self.lora:
            raise BadKey("quantize", "needs model.lora, which freezes the matrices; to train rounded ones use compress")
        return self

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise BadKey("num_attention_heads", f"{heads} does not divide hidden_size, {self.hidden_size}")
        if heads % self.kv_heads:
            raise BadKey("num_key_value_heads", f"{self.kv_heads} does not divide num_attention_heads, {heads}")
        if self.partial_rotary_factor and self.head_size % 2:
            raise BadKey("head_dim", f"rotary embeddings need an even head size, got {self.head_size}")
        return self

    @model_validator(mode="after")
    def _ignored_fields_are_not_set(self) -> Self:
        for key, field in type(self).model_fields.items():
            if key in self.transformers_ignores and getattr(self, key) != field.default:
                raise BadKey(key, f"{self.model_type} has no such setting, got {getattr(self, key)}")
        return self


class Decoder(nnx.Module):
    """A causal language model. The training step runs its parts; calling it runs the whole."""

    def __init__(self, config: Architecture, rngs: nnx.Rngs, layers: slice | Array = slice(None)) -> None:
        """A stage draws only its own `layers`."""

        def table() -> Linear:
            return Linear(("embed", config.hidden_size), ("vocab", config.vocab_size), config.initializer_range, rngs)

        def layer(key: Array) -> nnx.Module:
            own = nnx.Rngs(key)
            layer = config.layer(own)
            if config.lora:  # last, so that a seed gives the same base with and without
                config.lora.adapt(layer, own)
            for matrix in matrices_of(layer).values():
                if config.quantize:
                    matrix.quantize(config.quantize)
                if config.compress:
                    matrix.activation_bits = config.compress.activation_bits
            return layer

        self.config = config
        self.embed_tokens = table()
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.layers = nnx.vmap(layer)(keys[layers])
        self.norm = config.final_norm()
        self.lm_head = None if config.tie_word_embeddings else table()
        self.embedded = config.after_look_up(rngs)

    def __call__(self, tokens: Any) -> Array:
        """tokens: [..., tokens], each a single document -> logits: [..., tokens, vocab]"""
        tokens = jnp.asarray(tokens)
        layer, stacked = nnx.split(self.layers)
        config = self.config
        if config.has_position_table and tokens.shape[-1] > config.context:
            raise ValueError(f"got {tokens.shape[-1]} tokens, but the model has only {config.context} positions")
        positions = jnp.arange(tokens.shape[-1], dtype=jnp.int32)
        row_of = by_layer(config, lambda own: own.row(positions, Parallel()))

        def run(x: Array, numbered: tuple[Array, Any]) -> tuple[Array, None]:
            number, weights = numbered
            x, _ = output_of(nnx.merge(layer, weights)(x, dataclasses.replace(row_of(number), layer=number)))
            return x, None

        def document(tokens: Array) -> Array:
            x = jnp.take(self.embed_tokens.weight[...], tokens, axis=0)
            if config.id_without_gradient is not None:
                x = jnp.where(tokens[:, None] == config.id_without_gradient, jax.lax.stop_gradient(x), x)
            x = x if self.embedded is None else self.embedded(x, positions)
            x, _ = jax.lax.scan(run, x, (jnp.arange(config.num_hidden_layers), stacked))
            return config.to_logits(self.norm(x) @ (self.lm_head or self.embed_tokens).weight[...].T)

        return jnp.vectorize(document, signature="(t)->(t,v)")(tokens)


def by_layer(config: Architecture, make: Callable[[Architecture], Tree]) -> Callable[[Array | int], Tree]:
    """Make arrays once for each kind of layer, and return what picks a layer's by its number, which may be traced."""
    settings = [config.of_layer(n) for n in range(config.num_hidden_layers)]
    kinds = list(dict.fromkeys(settings))
    made = list(map(make, kinds))
    if len(kinds) == 1:
        return lambda _: made[0]
    kind_of = jnp.array(list(map(kinds.index, settings)), jnp.int32)
    return lambda layer: jax.tree.map(lambda *choices: jax.lax.select_n(kind_of[layer], *choices), *made)


def output_of(result: Any) -> tuple[Array, Auxiliary | None]:
    """Part what a layer has returned."""
    return result if isinstance(result, tuple) else (result, None)


@functools.cache
def auxiliary_like(config: Architecture) -> Auxiliary | None:
    """Describe what a layer returns after its output, if anything."""

    def run(weights: Weights, x: Array) -> Auxiliary | None:
        row = config.of_layer(0).row(jnp.arange(len(x), dtype=jnp.int32), Parallel())
        return output_of(assemble(config, weights, "layers")(x, row))[1]

    return jax.eval_shape(run, layer_like(config), jax.ShapeDtypeStruct((2, config.hidden_size), jnp.float32))


def layer_like(config: Architecture) -> dict[str, jax.ShapeDtypeStruct]:
    """Describe one layer's weights."""
    specs = {name: spec for name, spec in weight_specs(config).items() if "layers" in spec.axes}
    return {name: jax.ShapeDtypeStruct(spec.shape[1:], spec.working_dtype(FP32)) for name, spec in specs.items()}


def matrices_of(layer: nnx.Module) -> dict[str, Matrix]:
    """The modules that quantizing and compressing apply to, by their weights' names. A router is not among them."""
    nodes = [(path, node) for path, node in nnx.iter_graph(layer) if isinstance(node, Matrix)]
    return {".".join(map(str, ("layers", *path, "weight"))): node for path, node in nodes}


@functools.cache
def layer_matrices(config: Architecture) -> dict[str, Matrix]:
    """The same for a model's stack of layers, with no values."""
    return matrices_of(_abstract(config).layers)


def inputs_of_matrices(config: Architecture) -> dict[str, int]:
    return {name: matrix.weight.shape[-1] for name, matrix in layer_matrices(config.as_merged).items()}


@functools.cache
def _abstract(config: Architecture) -> Decoder:
    return nnx.eval_shape(lambda: Decoder(config, nnx.Rngs(0)))


def _variables(module: nnx.Module) -> dict[str, Any]:
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


@functools.cache
def weight_specs(config: Architecture) -> dict[str, WeightSpec]:
    """The one description of the weights, from which every layout follows."""
    trained = _trained(config)
    compressed = layer_matrices(config) if config.compress and config.compress.changes_weights else {}
    specs = {}
    for name, variable in _variables(_abstract(config)).items():
        specs[name] = WeightSpec(
            shape=variable.shape,
            axes=("layers", *variable.axes) if name.startswith("layers.") else variable.axes,
            head_dim=config.head_size,
            ends=_ends(config, name),
            trained=name in trained,
            tensor="" if name.endswith(SCALES) else tensor_of(name, tuple(variable.axes)),
            dtype=variable.dtype if name.endswith((CODES, SCALES)) else None,
            counts_blocks=name.endswith(SCALES),
            compressed=name in compressed,
        )
    return specs


def weights_matching(config: Architecture, pattern: str, key: str) -> set[str]:
    """The weights that a pattern of the config's `key` names. A tied head is another name of the embedding."""
    names = {name: name for name in _variables(_abstract(config))} | {HEAD: config.head}
    return matching(pattern, names, key)


def _trained(config: Architecture) -> set[str]:
    trained = set(_variables(_abstract(config)))
    if config.lora:
        trained = {name for name in trained if name.endswith(FACTORS)}
        trained.update(*(weights_matching(config, table, "model.lora.train") for table in config.lora.train))
    trained.difference_update(*(weights_matching(config, pattern, "model.freeze") for pattern in config.freeze))
    if not trained:
        raise InputError(f"model.freeze: {', '.join(config.freeze)} leaves no weight to train")
    return trained


def _ends(config: Architecture, name: str) -> tuple[str, ...]:
    """The ends of a pipeline that use a weight."""
    if name.startswith("layers."):
        return ()
    if name.startswith("embedded."):
        return ("first",)
    if name != EMBEDDING:
        return ("last",)
    return ("first", "last") if config.tie_word_embeddings else ("first",)


def random_weights(config: Architecture, seed: Array | int, layers: slice | Array = slice(None)) -> Weights:
    model = Decoder(config, nnx.Rngs(jax.random.key(seed)), layers)
    return {name: variable[...] for name, variable in _variables(model).items()}


def assemble(config: Architecture, weights: Mapping[str, Array], part: str | None = None) -> Any:
    """Build the model, or only its `part` "embedded", "layers" or "norm", around `weights`, or one layer's."""
    module = _abstract(config) if part is None else getattr(_abstract(config), part)
    if module is None:
        return None
    graph, state = nnx.split(module)
    prefix = () if part is None else (part,)
    flat = [(path, old.replace(weights[".".join(map(str, prefix + path))])) for path, old in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(flat))
