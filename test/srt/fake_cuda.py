"""A `cuda` device on the CPU, which refuses what a real one does and counts what it is asked for.

Torch takes its tensors for CUDA's, so each line of Python yields the operators that it would on a
GPU. Entering it changes torch's CUDA state for good, so it needs a process of its own.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import types
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
PAGEABLE_BYTES = 2**16  # CUDA promises not to wait only for so small a copy of unpinned memory
_UNARRIVED = -7
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
_WRITE_ONLY = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones}
_WRITE_ONLY |= {aten.new_full, aten.fill_, aten.zero_, aten.copy_}
# These touch only the listed places of their first argument.
_GATHERS = {aten.index, aten.gather, aten.take, aten.index_select, aten.embedding}
_SCATTERS = {aten.index_put_, aten.scatter_, aten.scatter_add_, aten.scatter_reduce_}
# One kernel on CUDA, which torch would ask the device before it chose.
_FUSED = {aten.scaled_dot_product_attention, aten.rms_norm}


@dataclasses.dataclass
class Counts:
    """`bytes` has each operator's inputs and outputs once, which is the least that it moves."""

    syncs: list[str] = dataclasses.field(default_factory=list)  # the cause of each
    copies: int = 0  # between the host and the device
    sent_bytes: int = 0
    operators: int = 0
    bytes: int = 0


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device="cuda:0", **layout
        )
        tensor.values = values  # on the CPU, or on `meta`
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, _types, args=(), kwargs=None):
        raise RuntimeError(f"{func} was called outside the fake device")

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, _stream):
        pass

    def __repr__(self):
        return f"CudaTensor({self.values})"


def _map(kind, change, tree):
    """Torch's own is several times slower."""
    if isinstance(tree, dict):
        return {key: _map(kind, change, part) for key, part in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([_map(kind, change, part) for part in tree])
    return change(tree) if isinstance(tree, kind) else tree


def _values(tree):
    return _map(CudaTensor, lambda tensor: tensor.values, tree)


def _tensors(tree):
    found = []
    _map(torch.Tensor, found.append, tree)
    return found


def _bytes(tree):
    """A broadcast dimension is read once."""
    return sum(
        math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride)
        * t.element_size()
        for t in _tensors(tree)
    )


def _traffic(func, args, kwargs, result):
    kind, others = func.overloadpacket, _bytes((args[1:], kwargs))
    if kind in _GATHERS:
        return others + 2 * _bytes(result)
    if kind in _SCATTERS:
        return others + max(map(_bytes, args[1:]))
    return others + _bytes(result) + (0 if kind in _WRITE_ONLY else _bytes(args[:1]))


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_fake_pinned", False)


class _Pinning(TorchFunctionMode):
    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        pins = kwargs.pop("pin_memory", False) or func is torch.Tensor.pin_memory
        result = args[0].clone() if func is torch.Tensor.pin_memory else func(*args, **kwargs)
        if pins:
            result.untyped_storage().is_fake_pinned = True
        return result


class Device(TorchDispatchMode):
    """Tensors of more than `most_values` have only a shape. What is reduced from them is all 1."""

    def __init__(self, most_values):
        super().__init__()
        self.counts, self._most_values, self._arriving = Counts(), most_values, []
        self._capturing = None

    def take_counts(self):
        counts, self.counts = self.counts, Counts()
        return counts

    @contextlib.contextmanager
    def capture(self, graph, *_pool_and_stream):
        """Like a real graph, it keeps its tensors and numbers, and cannot reach the host."""
        if torch.is_inference_mode_enabled():
            raise RuntimeError("the generator's state would be of no use to later captures")
        before, self._capturing = self.take_counts(), []
        yield
        captured, self.counts = self.counts, before
        graph.replay = functools.partial(self._replay, self._capturing, captured.bytes)
        self._capturing = None
        if captured.syncs or captured.copies:
            raise RuntimeError(f"a graph cannot hold {captured.syncs or 'a copy from the host'}")

    def _replay(self, calls, traffic):
        with _disable_current_modes(), torch.inference_mode():
            for func, inputs, outputs in calls:
                results = _tensors(self._compute(func, *inputs))
                for output, result in zip(_tensors(outputs), results, strict=True):
                    if not (func._schema.is_mutable or output.is_meta):
                        output.copy_(result)
        self.counts.operators += 1
        self.counts.bytes += traffic

    def wait(self, cause):
        self.counts.syncs.append(cause)
        with _disable_current_modes():
            for host, values in self._arriving:
                host.copy_(values)
        self._arriving.clear()

    def kernel(self, function, tables=()):
        """Makes one operator of a kernel's stand-in. It touches little of the `tables`, which
        are the places or names of arguments."""

        def launch(*args, **kwargs):
            self._refuse_mixed(function, (args, kwargs))
            args, kwargs = _values((args, kwargs))
            with _disable_current_modes():
                result = function(*args, **kwargs)
            moved = [x for key, x in (*enumerate(args), *kwargs.items()) if key not in tables]
            self.counts.operators += 1
            self.counts.bytes += _bytes((moved, result))
            return _map(torch.Tensor, CudaTensor, result)

        return launch

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), func.overloadpacket
        there = [t for t in _tensors((args, kwargs)) if isinstance(t, CudaTensor)]
        ends_there = kwargs["device"].type == "cuda" if kwargs.get("device") else bool(there)
        if kind not in _FUSED:  # inference mode leaves composite operators whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if not (there or ends_there):
            return func(*args, **kwargs)
        if kind is aten._to_copy and bool(there) != ends_there:
            return self._move(args[0], kwargs.get("dtype"), kwargs.get("non_blocking", False))
        if kind is aten.empty_like and not ends_there:
            return func(*_values(args), **kwargs)
        if kind is aten.copy_ and len(there) == 1:
            return self._copy(*args, **kwargs)
        if kind in (aten.index, aten.index_put_) and isinstance(args[0], CudaTensor):
            args = self._send_indices(*args)
        elif kwargs.get("output_size") is not None:
            pass  # that is there to spare the wait
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
            self.wait(kind.__name__)
        if kind is aten._local_scalar_dense:
            return 1 if args[0].values.is_meta else args[0].values.item()
        takes_numbers = torch.Tag.pointwise in func.tags or kind is aten.fill_
        self._refuse_mixed(func, (args, kwargs), takes_numbers=takes_numbers)
        result = self._compute(func, *_values((args, kwargs)))
        if not (func.is_view or kind in _FREE):
            self.counts.operators += 1
            self.counts.bytes += _traffic(func, args, kwargs, result)
            if self._capturing is not None:
                self._capturing.append((func, _values((args, kwargs)), result))
        if func._schema.is_mutable and func._schema.returns:
            return kwargs.get("out", args[0] if args else None)
        # A view shares its base's version counter, which a tensor of inference mode lacks.
        inference = there[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(inference):
            return _map(torch.Tensor, CudaTensor, result)

    def _refuse_mixed(self, func, arguments, *, takes_numbers=False):
        for tensor in _tensors(arguments):
            if not isinstance(tensor, CudaTensor) and (tensor.dim() or not takes_numbers):
                raise RuntimeError(f"{func} got tensors on two devices, cuda and cpu")

    def _compute(self, func, args, kwargs):
        def run(device):
            placed = kwargs | ({"device": torch.device(device)} if "device" in kwargs else {})
            inputs = _map(torch.Tensor, lambda t: t.to(device), (args, placed))
            return func(*inputs[0], **inputs[1])

        def shrink(tensor):
            if tensor.numel() > self._most_values:
                return tensor.to("meta")
            return torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor

        inputs = _tensors((args, kwargs))
        if func.is_view:
            return func(*args, **kwargs)
        if not inputs or any(tensor.is_meta for tensor in inputs):
            shapes = run("meta")
            if inputs or shapes.numel() > self._most_values:
                return _map(torch.Tensor, shrink, shapes)
        return _map(torch.Tensor, shrink, run("cpu"))

    def _send_indices(self, tensor, indices, *rest):
        """Torch sends what is on the host, and waits. A mask must be counted before it is used."""

        def send(part):
            return part if isinstance(part, CudaTensor) else self._move(part, None, False)

        if any(index.dtype == torch.bool for index in _tensors(indices)):
            self.wait("a mask as an index")
        if rest and not rest[0].dim():
            rest = send(rest[0]), *rest[1:]
        return tensor, _map(torch.Tensor, send, indices), *rest

    def _move(self, source, dtype, non_blocking):
        if isinstance(source, CudaTensor):
            to = torch.empty_like(source.values, dtype=dtype, device="cpu")
            to.untyped_storage().is_fake_pinned = non_blocking
        else:
            place = "meta" if source.numel() > self._most_values else "cpu"
            to = CudaTensor(torch.empty_like(source, dtype=dtype, device=place))
        return self._copy(to, source, non_blocking)

    def _copy(self, to, source, non_blocking=False):
        self.counts.copies += 1
        self.counts.bytes += _bytes(source)
        values = _values(source)
        values = torch.ones((), dtype=values.dtype) if values.is_meta else values
        if isinstance(to, CudaTensor):
            self.counts.sent_bytes += _bytes(source)
            if not non_blocking:
                self.wait("a blocking copy to the device")
            elif not is_pinned(source) and _bytes(source) > PAGEABLE_BYTES:
                self.wait("a large copy of unpinned memory")
            to.values.copy_(values)
        elif non_blocking and is_pinned(to):
            self._arriving.append((to.fill_(_UNARRIVED), values.clone()))
        else:
            self.wait("a read")
            to.copy_(values)
        return to


@contextlib.contextmanager
def device(most_values=math.inf):
    """Streams and events are the CPU's. Waiting for an event counts as a sync, unless it or a
    later one has been waited for."""
    fake, idle = Device(most_values), contextlib.nullcontext
    turns, passed = itertools.count(1), 0

    def record(event, _stream=None):
        event.turn = next(turns)

    def synchronize(event):
        nonlocal passed
        if vars(event).setdefault("turn", next(turns)) > passed:
            passed = event.turn
            fake.wait("an event")

    class TimedEvent(torch.cpu.Event):
        def __init__(self, *, enable_timing=False):
            self.is_timed = enable_timing

        def elapsed_time(self, end):
            assert self.is_timed
            assert self.turn < end.turn <= passed
            return 1.0

    torch._C._ensureCUDADeviceGuardSet()
    with contextlib.ExitStack() as stack:
        # So that `torch.tensor(..., device="cuda")` shows as the copy that it is.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        streams = dict.fromkeys(("_lazy_init", "Stream", "stream", "graph_pool_handle"), idle)
        graphs = {"CUDAGraph": types.SimpleNamespace, "graph": fake.capture}
        for context in (
            mock.patch.multiple(torch.cuda, **streams, **graphs, Event=TimedEvent),
            mock.patch.multiple(torch.cuda, synchronize=lambda *_: fake.wait("synchronize")),
            mock.patch.object(torch, "get_device_module", return_value=torch.cpu),
            mock.patch.multiple(torch.cpu.Event, record=record, synchronize=synchronize),
            mock.patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True),
            _Pinning(),
            fake,
        ):
            stack.enter_context(context)
        yield fake


def attempt(source):
    """For the device's own tests: the counts of a statement on `x`, or the error that it raises."""
    with device(2**17) as fake:
        names = {"torch": torch, "x": torch.arange(6, device="cuda")}
        fake.take_counts()
        try:
            exec(source, names)
        except (RuntimeError, AssertionError) as error:
            return repr(error)
    return fake.counts
