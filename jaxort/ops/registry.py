"""The operator registry. An operator is a function, and its signature is its schema.

Positional parameters are the node's inputs, and keyword-only parameters are its attributes. The
following keywords are reserved, and jaxort passes them to an operator that declares them:

    config          the model's `KernelConfig`: its precision and kernel selection
    context         the `LoweringContext`, which also adds run-time checks
    outputs         the node's output count
    xp              numpy or jax.numpy, for an operator with no input to infer that from
    epilogue        the elementwise computation that a pass has fused into the node
    rng_state       the state that a random operator samples from: see `rng.py`
    channels_last   set by a pass, if the node's images are [batch, *spatial, channels]
    caches          the run's `CacheAllocator`, which chooses the memory of key-value caches

An operator that declares `builder` is a composite. It is called at load time with graph values, and
emits the nodes that replace it: see `graph/expansion.py`.
"""

import dataclasses
import functools
import importlib
import inspect
import pickle
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxort import errors
from jaxort.ops.common import Graph

INTERNAL = "jaxort"  # The domain of the operators that only passes and composites emit.
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
_RESERVED_KEYWORDS = frozenset(
    {
        "config",
        "context",
        "outputs",
        "xp",
        "epilogue",
        "rng_state",
        "channels_last",
        "caches",
    }
)

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """One version of an operator.

    Attributes:
        host: Inputs whose values determine a shape, and so must be NumPy arrays.
        static: Inputs that are never treated as weights. They are NumPy arrays when constant.
        buffers: Inputs that are weights but are not trained, and so are not in `Model.params`.
        numpy: Whether the function also runs when all its inputs are NumPy arrays.
        elementwise: Whether it is elementwise with broadcasting, and so can fuse into an epilogue.
        unbounded_output: Whether small inputs can produce a large output.
        host_only: Whether it can run only in NumPy, between compiled programs.
        speculative: Whether tracing it may raise `NeedsHostError`, and so fall back to the host.
        is_custom: Whether a user registered it with `register_op`.
        contraction: The kind of operator, if it multiplies its first input by packable weights.
        weight_index: The input index of a contraction's weights. Variadic inputs are weights too.
        is_reshape: Whether it keeps the elements and their order, and changes at most the shape.
    """

    name: str
    function: Callable[..., Any]
    since: int = 1
    domain: str = ""
    host: Sequence[str] = ()
    static: Sequence[str] = ()
    buffers: Sequence[str] = ()
    numpy: bool = False
    elementwise: bool = False
    unbounded_output: bool = False
    host_only: bool = False
    speculative: bool = False
    is_custom: bool = False
    contraction: typing.Literal["convolution", "matmul"] | None = None
    weight_index: int = 1
    is_reshape: bool = False

    def __call__(self, *inputs: object, **keywords: object) -> tuple[Any, ...]:
        results = self.function(*inputs, **keywords)
        return results if isinstance(results, tuple) else (results,)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        # Another process may have registered a different function under this name.
        if self.is_custom:
            raise pickle.PicklingError(f"{self.name} is a custom operator, and cannot be pickled")
        names = (field.name for field in dataclasses.fields(self) if field.name != "function")
        return _unpickle_operator, ({name: getattr(self, name) for name in names},)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature, with `**attributes: Unpack[SomeTypedDict]` expanded."""
        parameters = list(inspect.signature(self.function).parameters.values())
        if not self.is_custom and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
            (fields,) = typing.get_args(parameters.pop().annotation)
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters += [
                inspect.Parameter(name, keyword, default=None) for name in fields.__annotations__
            ]
        return inspect.Signature(parameters)

    @functools.cached_property
    def input_names(self) -> list[str]:
        """The names of the inputs, excluding a variadic one."""
        parameters = self.signature.parameters.values()
        return [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]

    @functools.cached_property
    def host_indices(self) -> frozenset[int]:
        return frozenset(map(self.input_names.index, self.host))

    @functools.cached_property
    def static_indices(self) -> frozenset[int]:
        return self.host_indices | frozenset(map(self.input_names.index, self.static))

    @functools.cached_property
    def buffer_indices(self) -> frozenset[int]:
        return frozenset(map(self.input_names.index, self.buffers))

    @functools.cached_property
    def is_composite(self) -> bool:
        return not self.is_custom and "builder" in self.signature.parameters

    @functools.cached_property
    def subgraph_names(self) -> frozenset[str]:
        """The attributes that a composite takes as graphs."""
        parameters = self.signature.parameters.values()
        return frozenset(p.name for p in parameters if p.annotation in (Graph, Graph | None))

    @functools.cached_property
    def reserved_keywords(self) -> frozenset[str]:
        """The reserved keywords that the function declares. They are not attributes."""
        names = {"builder", "outputs"} if self.is_composite else _RESERVED_KEYWORDS
        names = {"outputs"} if self.is_custom else names
        return frozenset(names).intersection(self.signature.parameters)

    @functools.cached_property
    def may_call_kernel(self) -> bool:
        return self.has_keyword("config") or self.has_keyword("epilogue")

    def has_keyword(self, keyword: str) -> bool:
        """Returns whether the function declares the reserved `keyword`."""
        return keyword in self.reserved_keywords


OPERATORS: dict[tuple[str, str], list[Operator]] = {}  # Complete after `import_catalog`.


def import_catalog() -> None:
    """Registers all built-in operators, whose modules a cached program does not need."""
    importlib.import_module("jaxort.ops.catalog")


@dataclasses.dataclass(frozen=True)
class _DeferredFunction:
    """A built-in operator's function, which is imported when it is first called or inspected."""

    domain: str
    name: str
    since: int

    @functools.cached_property
    def __wrapped__(self) -> Callable[..., Any]:
        import_catalog()
        operator = find_operator(self.domain, self.name, self.since)
        assert operator is not None
        return operator.function

    def __call__(self, /, *inputs: object, **keywords: object) -> object:
        return self.__wrapped__(*inputs, **keywords)


def _unpickle_operator(fields: dict[str, Any]) -> Operator:
    key = fields["domain"], fields["name"], fields["since"]
    if (operator := find_operator(*key)) and operator.since == fields["since"]:
        return operator
    return Operator(function=_DeferredFunction(*key), **fields)


def op(name: str, **properties: Any) -> Callable[[Function], Function]:  # noqa: ANN401
    """Registers a function as a version of an operator. `Operator` lists the properties."""

    def register_function(function: Function) -> Function:
        operator = Operator(name, function, **properties)
        OPERATORS.setdefault((operator.domain, name), []).append(operator)
        return function

    return register_function


def register_op(
    name: str, *, domain: str = "", since: int = 1, host: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Returns a decorator that registers a JAX function as an operator for models loaded later.

    The function's positional parameters receive the node's inputs, and its keyword-only parameters
    receive the attributes. It returns an array or a tuple of arrays.

    Args:
        name: The nodes' `op_type`.
        domain: The nodes' domain.
        since: The first opset version of `domain` to which this definition applies.
        host: The parameters whose values determine a shape. They are passed as NumPy arrays.
    """
    import_catalog()
    key = "" if domain == "ai.onnx" else domain, name

    def register_function(function: Function) -> Function:
        operator = Operator(name, function, since, key[0], tuple(host), is_custom=True)
        versions = OPERATORS.get(key, [])
        if domain == INTERNAL or key == ("", "Constant") or any(not v.is_custom for v in versions):
            raise errors.InvalidArgument(f"jaxort has its own {name} in the domain {domain!r}.")
        if unknown := [each for each in host if each not in operator.input_names]:
            raise errors.InvalidArgument(
                f"host names {unknown}, but the inputs of {name} are {operator.input_names}."
            )
        OPERATORS[key] = [*(each for each in versions if each.since != since), operator]
        return function

    return register_function


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    """Returns the newest version of the operator whose `since` is at most `opset`, or None."""
    newest = None
    for version in OPERATORS.get((domain, name), ()):  # Loading calls this 10 times for each node.
        if version.since <= opset and (newest is None or version.since > newest.since):
            newest = version
    return newest


def list_custom_operators() -> list[tuple[str, str]]:
    """Returns the domain and the name of each operator that `register_op` has added."""
    # The copy is atomic, whereas another thread may be importing the catalog.
    return sorted(
        key for key, versions in OPERATORS.copy().items() if versions and versions[0].is_custom
    )
