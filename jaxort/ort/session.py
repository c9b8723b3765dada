"""InferenceSession and the metadata classes that it returns."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxort import errors, forking, garbage_collection, jax_internals
from jaxort.graph.interface import ModelSource, Placement, Port
from jaxort.options import Options
from jaxort.ort import loading, values, warm_up
from jaxort.ort import providers as execution_providers
from jaxort.ort.binding import IOBinding
from jaxort.ort.loaded_model import LoadedModel, ModelMetadata
from jaxort.ort.settings import RunOptions, SessionOptions
from jaxort.ort.values import OrtDevice, OrtValue
from jaxort.runtime import results
from jaxort.runtime.profiling import Profile
from jaxort.typing import PyTree

_IGNORED_OPTIONS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_get_thread_pool = functools.cache(
    lambda: concurrent.futures.ThreadPoolExecutor(None, "jaxort-run")
)
forking.call_in_child(_get_thread_pool.cache_clear)


@dataclasses.dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Runs an ONNX model on NumPy arrays, as onnxruntime's class of this name does.

    Args:
        path_or_bytes: The model.
        sess_options: See `SessionOptions`.
        providers: Names, or (name, options) pairs, in order of preference. By default all that
            are available.
        provider_options: The providers' options, if they are not given in pairs.
        **options: jaxort's own options, such as `precision`. See docs/session.md.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Sequence[execution_providers.ProviderSpec] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        **options: Any,  # noqa: ANN401
    ) -> None:
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        # `set_providers` reloads the model, possibly from another working directory.
        self._source = os.path.abspath(self._model_path) if self._model_path else path_or_bytes
        self._sess_options = sess_options or SessionOptions()
        if not isinstance(self._sess_options, SessionOptions):
            raise TypeError(f"sess_options must be jaxort's SessionOptions, not {sess_options!r}.")
        supported = {field.name for field in dataclasses.fields(Options)}
        if unknown := sorted(options.keys() - supported - _IGNORED_OPTIONS):
            warnings.warn(f"Ignoring {unknown}: the options are {sorted(supported)}.", stacklevel=2)
        self._jaxort_options = Options(
            **{name: options[name] for name in supported & options.keys()}
        )
        self._profile: Profile | None = None
        self._save_profile: Callable[[], str | None] = str
        self._load_model(providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, PyTree],
        run_options: RunOptions | None = None,
    ) -> list[PyTree]:
        """Returns the outputs in `output_names`, or all."""
        call = self._loaded.executor.repeated_call
        if (
            call
            and not (run_options and run_options.terminate)
            and (outputs := call.try_run(output_names, input_feed))
        ):
            return outputs
        return self._execute_model(output_names, input_feed, run_options, to_host=True)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but returns OrtValues that stay on the session's device."""
        outputs = self._execute_model(output_names, input_dict_ort_values, run_options)
        return [values.wrap_result(y, self._device) for y in outputs]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._execute_bound(functools.partial(self._execute_model, run_options=run_options))

    def run_async[T](
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, PyTree],
        callback: Callable[[list[PyTree], T, str], None],
        user_data: T,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, and then calls `callback(results, user_data, error_message)`."""

        def call_callback(future: concurrent.futures.Future) -> None:
            error = future.exception()
            callback([] if error else future.result(), user_data, str(error or ""))

        future = _get_thread_pool().submit(
            self._execute_model, output_names, dict(input_feed), run_options, to_host=True
        )
        future.add_done_callback(call_callback)

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, or an empty string if there is none."""
        self._profile = None
        return self._save_profile() or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def enable_fallback(self) -> None:
        """Does nothing, because a session never switches providers automatically."""

    disable_fallback = enable_fallback

    def warm_up(
        self,
        make_feeds: Callable[..., Mapping[str, PyTree]] | None = None,
        /,
        **sizes: Iterable[int],
    ) -> None:
        """Compiles in advance the programs for every combination of `sizes`.

        On a GPU it also waits for autotuning.

        Args:
            make_feeds: Takes the sizes as keywords, and returns feeds. Without it, `sizes` must
                name the inputs' symbolic dimensions. Float feeds are then filled with ones, and
                other feeds with zeros.
            **sizes: The values that each size can take, such as `range(1, 9)`.
        """
        make_feeds = make_feeds or warm_up.make_feed_factory(self._loaded.inputs, sizes.keys())
        for call_sizes in warm_up.iterate_size_combinations(sizes):
            self._execute_model(None, make_feeds(**call_sizes), must_compile=True)
        self._loaded.executor.wait_for_compilations()

    def get_inputs(self) -> list[NodeArg]:
        return _create_node_args(self._loaded.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _create_node_args(self._loaded.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _create_node_args(self._loaded.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._loaded.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(
        self,
        providers: Sequence[execution_providers.ProviderSpec] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        """Reloads the model for `providers`."""
        self._load_model(providers, provider_options)

    def placement(self) -> dict[str, Placement]:
        """Returns each node's placement and the reason for it, by node name."""
        return dict(self._loaded.placement)

    def _load_model(
        self,
        providers: Sequence[execution_providers.ProviderSpec] | None,
        provider_options: Sequence[Mapping[str, object]] | None,
    ) -> None:
        with forking.delay_fork(), garbage_collection.free_new_cycles():
            self._build_model(providers, provider_options)

    def _build_model(
        self,
        providers: Sequence[execution_providers.ProviderSpec] | None,
        provider_options: Sequence[Mapping[str, object]] | None,
    ) -> None:
        session_options = copy.copy(self._sess_options)
        selection = execution_providers.select_provider(
            providers,
            provider_options,
            deterministic=session_options.use_deterministic_compute,
            flushes_subnormals=session_options._entries.get("session.set_denormal_as_zero") == "1",
            thread_count=session_options.intra_op_num_threads,
            devices=self._jaxort_options.devices,
        )
        forbids_cpu = session_options._entries.get("session.disable_cpu_ep_fallback") == "1"
        if forbids_cpu and selection.platform == "cpu":
            raise errors.Fail(
                "session.disable_cpu_ep_fallback is set, but the session would run on the CPU."
            )
        profile = Profile(next(iter(selection.options)))
        self._loaded, self._load_with_overrides = loading.load_model(
            self._source, session_options, self._jaxort_options, selection, profile
        )
        self._selection = selection
        self._device = OrtDevice(
            selection.platform, selection.device_index * (selection.platform != "cpu")
        )
        self._providers, self._provider_options = list(selection.options), selection.options
        # The profile is written at the latest when the session is garbage-collected.
        if session_options.enable_profiling:
            self._profile = profile
            self._save_profile = weakref.finalize(
                self, profile.save, session_options.profile_file_prefix
            )

    def _execute_model(
        self,
        output_names: Sequence[str] | None,
        feed: Mapping[str, PyTree],
        run_options: RunOptions | None = None,
        *,
        to_host: bool = False,
        fetched: Sequence[str] = (),
        destinations: Mapping[str, PyTree] = {},
        must_compile: bool = False,
    ) -> list[PyTree]:
        """Blocks until the results are ready, so that the caller may then modify the feeds.

        If `to_host`, the results are NumPy arrays. `Executor.run` describes the other parameters.
        """
        loaded, profile = self._get_model_for_feed(feed), self._profile
        executor = loaded.executor
        slots = loaded.get_output_slots(output_names)
        should_stop = bool if run_options is None else lambda: run_options.terminate
        try:
            with (
                jax_internals.use_default_config(),
                profile.record_span("model_run") if profile else contextlib.nullcontext(),
            ):
                if (stream := self._selection.user_stream) and executor.devices.context:
                    executor.devices.context.synchronize(stream)
                feeds = [loaded.convert_feed(port, feed[port.name]) for port in loaded.inputs]
                outputs = executor.run(
                    feeds,
                    slots,
                    fetched=slots
                    if to_host
                    else loaded.get_output_slots(fetched)
                    if fetched
                    else (),
                    destinations=loaded.map_to_slots(destinations) if destinations else {},
                    should_stop=should_stop,
                    profile=profile,
                    must_compile=must_compile or profile is not None,
                    may_grow_caches=not to_host,
                )
                if to_host:
                    if not (profile or executor.cache_slots):
                        executor.record_call(output_names, slots, feed, loaded.input_names)
                    is_new = executor.cache_slots and [
                        slot in executor.cache_slots and slots.index(slot) == index
                        for index, slot in enumerate(slots)
                    ]
                    return results.to_owned_arrays(
                        outputs, [feeds, executor.weights.values()], is_new or ()
                    )
                return results.detach_results(outputs, feeds)
        except errors.Error:
            raise
        except Exception as error:
            raise errors.RuntimeException(
                f"XLA could not compile or run the model: {type(error).__name__}: {error}"
            ) from error

    def _get_model_for_feed(self, feed: Mapping[str, PyTree]) -> LoadedModel:
        """Validates the names in `feed`, and returns the model that has exactly those inputs."""
        if not isinstance(feed, Mapping):
            raise TypeError(
                f"The feed must map input names to arrays, but is a {type(feed).__name__}."
            )
        if feed.keys() == self._loaded.input_names:
            return self._loaded
        required = [port.name for port in self._loaded.inputs]
        feed = {name: x for name, x in feed.items() if x is not None or name in required}
        overridden = frozenset(port.name for port in self._loaded.overridable if port.name in feed)
        if unknown := [name for name in feed if name not in required and name not in overridden]:
            raise errors.InvalidArgument(
                f"The model takes the inputs {required}, but the feed has {unknown}."
            )
        if missing := [name for name in required if name not in feed]:
            raise errors.InvalidArgument(
                f"Required inputs ({missing}) are missing from the feed, which has {list(feed)}."
            )
        if overridden and self._load_with_overrides:
            return self._load_with_overrides(overridden)
        return self._loaded


def _create_node_args(ports: Sequence[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type_name, list(port.shape or ())) for port in ports]
