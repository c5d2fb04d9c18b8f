"""A worker that runs the named cases, each in a fork of its own, and prints how each ended.

A case compares with float64, which is never routed, and asks torch's profiler what has really run.
"""

import contextlib
import copy
import io
import json
import os
import pickle
import random
import signal
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

CASES = {}
ROWS, INPUTS, OUTPUTS = 48, 384, 512


def case(function):
    CASES[function.__name__] = function
    return function


def is_registered():
    return "CPU (inactive)" in torch._C._dispatch_dump("aten::addmm")


@contextlib.contextmanager
def onednn_shapes():
    """Yield a list that ends up with the shape of each left operand that oneDNN was given."""
    shapes = []
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=False) as profile:
        yield shapes
    calls = [event for event in profile.function_events if event.name == "mkldnn::_linear_pointwise"]
    shapes += [tuple(call.input_shapes[0]) for call in calls]


def network():
    return nn.Sequential(nn.Linear(INPUTS, OUTPUTS), nn.Tanh(), nn.Linear(OUTPUTS, INPUTS)).eval()


def operands():
    """Return a bias and two matrices, in a program that has a large weight."""
    layer = nn.Linear(INPUTS, OUTPUTS).requires_grad_(False)
    return layer.bias, torch.randn(ROWS, INPUTS), layer.weight.t()


def assert_close(got, exact):
    torch.testing.assert_close(got, exact.float(), rtol=1e-4, atol=2e-4, equal_nan=True)


def check(function, *tensors, routed):
    with onednn_shapes() as shapes:
        got = function(*tensors)
    assert bool(shapes) == routed
    assert_close(got, function(*(tensor.double() for tensor in tensors)))
    return got


def check_model(convert, routed=True):
    model, x = network(), torch.randn(ROWS, INPUTS)
    exact, converted = copy.deepcopy(model).double()(x.double()), convert(model, x)
    for _ in range(3):  # TorchScript optimises in its later runs.
        with onednn_shapes() as shapes:
            assert_close(converted(x), exact)
    assert shapes or not routed


@case
def large_products():
    bias, left, right = operands()
    check(torch.addmm, bias, left, right, routed=True)
    check(torch.mm, left, right.contiguous(), routed=True)
    check(nn.functional.linear, left.view(2, -1, INPUTS), right.t(), bias, routed=True)
    check(torch.mm, torch.randn(1, 1024), torch.randn(2048, 1024).t() / 32, routed=True)
    check(torch.mm, left[:2], right, routed=False)
    with torch.inference_mode():
        check(torch.addmm, bias, left, right, routed=True)


@case
def small_models_get_no_kernel():
    nn.Linear(32, 32), nn.Embedding(10_000, 64), nn.Conv2d(256, 256, 3), nn.LazyLinear(4096)
    nn.Linear(512, 512, dtype=torch.bfloat16)
    assert not is_registered()
    with torch.device("meta"):
        network()
    assert is_registered()


@case
def many_small_products_remove_the_kernels():
    bias, left, right = operands()
    small = torch.ones(2, 2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: all((small @ small).sum() == 8 for _ in range(10_100)), range(2)))
    assert not is_registered()
    check(torch.addmm, bias, left, right, routed=False)


@case
def odd_strides():
    bias, left, right = operands()
    check(torch.mm, torch.randn(2 * ROWS, INPUTS + 3)[::2, 3:], right, routed=True)
    check(torch.mm, left[:1].expand(ROWS, -1), right, routed=True)
    check(torch.mm, left, torch.randn(INPUTS * OUTPUTS + 1)[1:].view(OUTPUTS, INPUTS).t(), routed=True)
    check(torch.mm, left.t().contiguous().t(), right, routed=False)
    check(torch.mm, left, torch.randn(INPUTS, 2 * OUTPUTS)[:, ::2], routed=False)
    check(torch.mm, left, right[:, :1].expand(-1, OUTPUTS), routed=False)
    check(torch.addmm, bias.repeat(2)[::2], left, right, routed=False)
    check(lambda a, b: torch.mm(torch._neg_view(a), b), left, right, routed=True)


@case
def empty_and_broadcast_inputs():
    bias, left, right = operands()
    check(torch.addmm, bias, left[:0], right, routed=False)
    check(torch.addmm, bias, left[:, :0], right[:0], routed=False)
    check(torch.mm, left, right[:, :0], routed=False)
    for shape in (), (1,), (ROWS, 1), (1, OUTPUTS), (ROWS, OUTPUTS):
        check(torch.addmm, torch.randn(shape), left, right, routed=False)
    check(torch.addmm, bias[:1].expand(OUTPUTS), left, right, routed=False)
    check(lambda *tensors: torch.addmm(*tensors, beta=0.5, alpha=2), bias, left, right, routed=False)


@case
def nan_and_infinity():
    bias, left, right = operands()
    left[0, 0], left[1, 1], left[2, 2], right[1, 7], bias[3] = torch.nan, torch.inf, -torch.inf, 0, torch.nan
    check(torch.addmm, bias, left, right, routed=True)
    check(lambda *tensors: torch.addmm(*tensors, beta=0), bias, left, right, routed=False)


@case
def bad_input_gets_torchs_errors():
    bias, left, right = operands()
    for arguments, message in (
        ((bias, left, right[1:]), "cannot be multiplied"),
        ((bias, left[0], right), "must be a matrix"),
        ((bias.double(), left, right), "same dtype"),
        ((bias[1:], left, right), "size"),
    ):
        with pytest.raises(RuntimeError, match=message):
            torch.addmm(*arguments)
    check(torch.mm, left, right, routed=True)


@case
def other_dtypes_and_layouts():
    _, left, right = operands()
    with onednn_shapes() as shapes:
        for dtype in torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.complex64:
            product = torch.ones_like(left, dtype=dtype) @ torch.ones_like(right, dtype=dtype)
            assert product.dtype == dtype and (product == INPUTS).all()
        assert_close(torch.mm(left.to_sparse(), right), left.double() @ right.double())
    assert not shapes
    both = torch.complex(left, left), torch.complex(right, right)
    torch.testing.assert_close(both[0].conj() @ both[1], both[0].conj().resolve_conj() @ both[1])


@case
def autocast():
    model = network()
    with onednn_shapes() as shapes, torch.autocast("cpu"):
        assert model(torch.randn(ROWS, INPUTS)).dtype == torch.bfloat16
    assert not shapes


@case
def gradients():
    def derivatives(*tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(torch.addmm(*tensors).tanh_().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(first[1].square().mean(), tensors)
        return torch.cat([one.flatten() for one in (*first, *second)])

    bias, left, right = operands()
    check(derivatives, bias, left, right, routed=True)
    check(lambda a, b: torch.vmap(lambda row: row @ b)(a), left, right, routed=True)


@case
def torchscript():
    check_model(lambda model, x: torch.jit.script(model))
    check_model(torch.jit.trace)
    assert "mkldnn" not in str(torch.jit.trace(network(), torch.randn(ROWS, INPUTS)).inlined_graph)
    check_model(lambda model, x: pickle.loads(pickle.dumps(model)))


@case
def subclasses_see_no_other_operator():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    _, left, right = operands()
    assert type(torch.mm(left.as_subclass(Watched), right)) is Watched
    assert seen == [torch.mm]


@case
def several_threads():
    torch.set_num_threads(2)
    bias, left, right = operands()
    exact = torch.addmm(bias.double(), left.double(), right.double())
    with ThreadPoolExecutor(4) as pool:
        for product in pool.map(lambda rows: torch.addmm(bias, left[:rows], right), range(20, ROWS)):
            assert_close(product, exact[: len(product)])
    script = torch.jit.script(network())
    assert_close(torch.jit.wait(torch.jit.fork(script, left)), script(left))


@case
def random_shapes_are_few_for_onednn():
    bias, _, right = operands()
    left = torch.randn(300, INPUTS)
    exact = torch.addmm(bias.double(), left.double(), right.double())
    with onednn_shapes() as shapes:
        for rows in random.Random(0).sample(range(30, 300), 90):
            product = torch.addmm(bias, left[:rows], right)
            assert product.is_contiguous() and product._base is None
            assert product.untyped_storage().nbytes() == product.nbytes
            assert_close(product, exact[:rows])
    assert len(shapes) >= 90 and len(set(shapes)) < 50
    check(lambda a, b: torch.autograd.grad((a.requires_grad_() @ b).relu_().sum(), a)[0], left[:29], right, routed=True)


@case
def the_programs_settings_win():
    _, left, right = operands()
    for change, on, off in (
        (torch._C._set_deterministic_algorithms, True, False),  # The public function imports for seconds.
        (lambda value: setattr(torch.backends.mkldnn, "enabled", value), False, True),
        (torch.set_float32_matmul_precision, "high", "highest"),
    ):
        change(on)
        with onednn_shapes() as shapes:
            left @ right
        assert not shapes
        change(off)
        check(torch.mm, left, right, routed=True)


@case
def mkl_cbwr_before_the_model():
    os.environ["MKL_CBWR"] = "AUTO"
    network()
    assert not is_registered()


@case
def mkl_cbwr_after_the_model():
    _, left, right = operands()
    os.environ["MKL_CBWR"] = "AUTO"
    check(torch.mm, left, right, routed=False)


def own_kernel():
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", lambda left, right: torch.tensor(7), "CPU")
    return library


@case
def own_kernel_before_the_model():
    _library = own_kernel()
    _, left, right = operands()
    assert torch.mm(left, right) == 7 and not is_registered()


@case
def own_kernel_after_the_model():
    _, left, right = operands()
    _library = own_kernel()
    assert torch.mm(left, right) == 7


@case
def a_wrong_onednn_is_not_used():
    library = torch.library.Library("mkldnn", "IMPL")
    library.impl("_linear_pointwise", lambda x, weight, *rest: x.new_zeros(len(x), len(weight)), "CPU")
    _, left, right = operands()
    assert_close(left @ right, left.double() @ right.double())
    assert not is_registered()


@case
def a_signal_handlers_error_reaches_the_program():
    def time_out(*_):
        raise RuntimeError("too slow")

    _, _, right = operands()
    left = torch.ones(2048, INPUTS)
    signal.signal(signal.SIGVTALRM, time_out)
    with pytest.raises(RuntimeError, match="too slow"):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        for _ in range(200):
            left @ right
    assert is_registered()


@case
def a_torch_that_lacks_a_part():
    del torch._C._get_fp32_precision_getter
    network()
    assert not is_registered()


@case
def loading_starts_no_thread_and_draws_no_number():
    torch.set_num_threads(2)
    threads = len(os.listdir("/proc/self/task"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nn.Linear(512, 512, device="meta")
    assert is_registered() and len(os.listdir("/proc/self/task")) == threads
    state = torch.get_rng_state()
    check(torch.mm, torch.ones(ROWS, INPUTS), torch.ones(INPUTS, OUTPUTS), routed=True)
    assert torch.equal(state, torch.get_rng_state())


def compiled():
    check_model(lambda model, x: torch.compile(model, fullgraph=True), routed=False)
    graphs = []
    uncompiled = torch.compiler.disable(lambda model, x: torch.mm(x, model[0].weight.t()), recursive=False)
    model, x = network(), torch.randn(ROWS, INPUTS)
    with onednn_shapes() as shapes:
        torch.compile(lambda: uncompiled(model, x), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert shapes and not any("mkldnn" in graph.code for graph in graphs)


def exported():
    check_model(lambda model, x: torch.export.export(model, (x,)).module())
    check(lambda a, b: torch.func.jvp(torch.mm, (a, b), (a, b))[1], torch.randn(ROWS, 384), torch.eye(384), routed=True)


def exported_to_onnx():
    import onnxruntime
    from torch.onnx._internal.torchscript_exporter import onnx_proto_utils

    # This step only adds custom functions, of which there are none, and would need the onnx package.
    onnx_proto_utils._add_onnxscript_fn = lambda model, opsets: model

    def convert(model, x):
        torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        session = onnxruntime.InferenceSession(file.getvalue())
        return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    check_model(convert, routed=False)


def run_in_fork(name):
    if not (child := os.fork()):
        try:
            torch.manual_seed(0)
            globals()[name]()
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        print(json.dumps([name, outcome]), flush=True)
        os._exit(0)
    os.waitpid(child, 0)


if __name__ == "__main__":
    assert_close(torch.ones(1), torch.ones(1))  # Its first use imports modules, which each fork would do again.
    for name in sys.argv[1:] or CASES:
        run_in_fork(name)
