"""An import leaves the module and its Python module alone, and other threads do not notice it."""

import builtins
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import nnkit as nk
from tests.interop.peers.imports import Written, arrays
from tests.interop.peers.test_from_torch import DropPath, options, predicted
from tests.support import close, names, normal, refused, same

X = torch.tensor(normal(3, 5, 4))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class Busy(nn.Module):
    """Has each part that the importer replaces. `visit` is called in the middle of `forward`."""

    def __init__(self, visit=lambda: None):
        super().__init__()
        self.visit = visit
        self.first = self.again = nn.Linear(4, 4)
        self.first.register_full_backward_hook(lambda *_: None)
        self.spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(5, momentum=None)
        self.drop = DropPath(0.5)

    def forward(self, x):
        x = self.spectral(self.first(x))
        self.visit()
        return self.drop(self.norm(self.again(x))).reshape(len(x), -1)


def identities(module):
    """Which objects the module, its parts, their classes and this file refer to."""
    owners = [*module.modules(), *map(type, module.modules()), sys.modules[__name__]]
    dicts = [vars(owner) for owner in owners]
    dicts += [x for part in module.modules() for x in vars(part).values() if isinstance(x, dict)]
    written = "weight", "__warningregistry__"  # by the older spectral norm, and by a warning
    return [{key: id(x) for key, x in each.items() if key not in written} for each in dicts]


def import_with_visitor(module, visitor):
    """Import, with `visitor` run by another thread in the middle of each call of the module."""
    importer, results = threading.get_ident(), []
    with ThreadPoolExecutor(1) as pool:
        module.visit = lambda: (
            threading.get_ident() == importer and results.append(pool.submit(visitor).result(60))
        )
        before = identities(module)
        imported = nk.from_torch(module, X)
    assert len(results) >= 4  # two traces and two comparisons
    assert identities(module) == before
    return imported, before, results


@pytest.mark.parametrize("training", [False, True])
def test_another_thread_finds_no_name_changed(training):
    module = Busy().train(training)
    _, before, results = import_with_visitor(module, lambda: identities(module))
    assert all(seen == before for seen in results)


def test_another_thread_runs_the_same_module():
    module = Busy().eval()

    def step():
        x = X.clone().requires_grad_()
        y = module(x)
        return arrays((y, *torch.autograd.grad(y.sum(), x)))

    expected = step()
    (model, state), _, results = import_with_visitor(module, step)
    same(results, [expected] * len(results))
    close(predicted(model, state, arrays(X)), expected[0])
    assert {"first", "first@1", "norm", "drop"} < set(names(model))


def test_another_thread_trains_the_same_module():
    module = Busy()
    before = module.norm.running_mean.clone()
    (_, state), _, results = import_with_visitor(module, lambda: module(X).shape)
    same(state.buffers["norm"]["mean"], arrays(before))
    assert module.norm.num_batches_tracked == len(results)


def test_another_thread_has_pytorch_its_logs_and_its_warnings(caplog):
    def look():
        x = torch.ones(2, requires_grad=True)
        Doubled.apply(x).sum().backward()
        with torch.inference_mode():
            is_inference = torch.is_inference_mode_enabled()
        logging.getLogger(__name__).warning("logged")
        with pytest.raises(UserWarning):  # as the tests' filters have it
            warnings.warn("warned", stacklevel=1)
        fast_path = torch.backends.mha.get_fastpath_enabled()
        return x.grad.tolist(), is_inference, fast_path, len(x), sys.stderr

    _, _, results = import_with_visitor(Busy(), look)
    assert results == [([2, 2], True, True, 2, sys.stderr)] * len(results)
    assert caplog.messages.count("logged") == len(results)


def test_two_threads_import_one_module_while_a_third_runs_it():
    module = Busy().eval()
    expected, done = arrays(module(X)), threading.Event()

    def keep_running():
        while not done.wait(0.005):
            same(arrays(module(X)), expected)

    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(keep_running)
        try:
            first, second = pool.map(nk.from_torch, [module] * 2, [X] * 2)
        finally:
            done.set()
        running.result()
    assert names(first[0]) == names(second[0])
    close([predicted(*first, arrays(X)), predicted(*second, arrays(X))], [expected] * 2)


def test_a_failed_import_restores_everything_and_prints_nothing(capfd):
    def libraries():
        owners = nn.Module, type(Doubled), torch.inference_mode, torch.SymBool
        owners += torch.backends.mha, nn.modules.transformer, logging.Logger, builtins
        return [dict(vars(owner)) for owner in owners]

    module = Written(lambda m, x: m.inner(x) if x.sum() > 0 else x, inner=Busy())
    with refused("depends on the values"):
        nk.from_torch(module, X)  # PyTorch completes itself in its first trace
    before = identities(module), libraries(), list(warnings.filters)
    with refused("depends on the values"):
        nk.from_torch(module, X)
    assert (identities(module), libraries(), warnings.filters) == before
    assert capfd.readouterr() == ("", "")


def test_a_closure_sees_the_mode_of_the_trace():
    module = Written(lambda _, x: nn.functional.dropout(x, 0.25, module.training)).eval()
    assert list(options(nk.from_torch(module, X)[0], "rate").values()) == [0.25]


def test_what_the_module_does_to_itself_stays_in_the_copy():
    class Merging(nn.Linear):
        """Changes its weight when it goes into eval mode, as loralib's layers do."""

        def train(self, mode=True):
            if not mode and not self.merged:
                self.weight.data += 1
                self.merged = True
            return super().train(mode)

        def forward(self, x):
            self.inputs.append(x)
            return super().forward(x)

    module = Merging(4, 2)
    module.merged, module.inputs = False, []
    weight = arrays(module.weight.clone())
    _, state = nk.from_torch(module, X)
    same(state.params["dense_0"]["kernel"], weight.T + 1)
    same(arrays(module.weight), weight)
    assert (module.merged, module.inputs) == (False, [])


def test_what_bypasses_the_copy_is_refused():
    features = {}
    module = Written(lambda m, x: m.a(x) + sum(m.kept.values()), a=nn.Linear(4, 4), kept=features)
    module.a.register_forward_hook(lambda _, inputs, y: features.update(a=y))
    with refused("writes to a dict that is also an attribute"):
        nk.from_torch(module, X)

    class Direct(nn.Linear):
        def __getattribute__(self, name):
            return object.__getattribute__(self, name)

    with refused("Direct.__getattribute__ must call super", TypeError):
        nk.from_torch(Direct(4, 4), X)


@pytest.mark.parametrize("kind", ["lazy", "compiled"])
def test_a_module_that_changes_in_its_first_call(kind):
    part = nn.Sequential(nn.LazyLinear(2) if kind == "lazy" else nn.Linear(4, 2), nn.Dropout())
    module = nn.Sequential(part if kind == "lazy" else torch.compile(part, backend="eager"))
    imported = nk.from_torch(module, X)
    close(predicted(*imported, arrays(X)), arrays(part.eval()(X)))
